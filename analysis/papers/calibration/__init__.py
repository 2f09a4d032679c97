"""iclprobe's own verdicts, tried on models whose circuit is known."""
