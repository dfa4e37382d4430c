"""Hydra's YAML files. Components have none: their configs come from their constructors."""
