"""The tasks of Abernethy et al. (2023), in numbers and in words."""
