"""Recipes, the training loop, and how far a model has come."""
