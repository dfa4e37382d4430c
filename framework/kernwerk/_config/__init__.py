"""Hydra alone: config schemas, overrides and composition."""
