"""The tasks of Bai et al. (2023), with their estimators and Bayes predictors."""
