"""Each paper's roles."""
