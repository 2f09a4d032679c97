"""Segmentation as weights (Abernethy et al. 2023)."""
