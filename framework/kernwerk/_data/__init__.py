"""Data that is read on demand: torch's data sets and loaders, Lightning's data modules, and image files."""
