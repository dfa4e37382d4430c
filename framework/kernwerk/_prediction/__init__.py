"""A trained model with its preprocessing, and the task `predict`."""
