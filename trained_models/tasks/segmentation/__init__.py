"""The task of finding the examples in a prompt, and the source that writes it."""
