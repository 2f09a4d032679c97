"""Gradient descent and algorithm selection as weights (Bai et al. 2023)."""
