"""What everything else rests on: errors, files, settings, seeds, devices and intervals."""
