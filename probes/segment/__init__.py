"""Finding the examples in a prompt."""
