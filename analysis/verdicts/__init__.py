"""From evidence to verdicts, as tidy tables. Nothing here draws or words them."""
