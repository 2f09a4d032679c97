"""`sweep`: train and probe a grid of recipes, and compare the models in one report."""
