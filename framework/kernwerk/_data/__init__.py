"""Data sets: their interface, standardisation, and reading on demand from torch's data sets and images."""
