"""Transformers as statisticians (Bai et al. 2023)."""
