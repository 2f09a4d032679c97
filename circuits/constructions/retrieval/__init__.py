"""Sparse retrieval as weights (Abernethy et al. 2023), and controls with known circuits."""
