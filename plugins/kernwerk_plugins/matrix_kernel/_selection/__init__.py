"""Chooses λ by cross-validation."""
