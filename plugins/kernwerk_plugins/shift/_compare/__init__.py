"""The folds, methods and fits of a comparison."""
