"""Finding the examples in a prompt (Abernethy et al. 2023, Section 4)."""
