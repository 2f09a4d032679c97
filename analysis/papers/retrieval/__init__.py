"""Sparse retrieval (Abernethy et al. 2023)."""
