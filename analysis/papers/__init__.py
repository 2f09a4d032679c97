"""The built-in theories, one folder each."""
