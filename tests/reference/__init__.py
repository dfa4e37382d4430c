"""Naive float64 implementations, written for clarity, that the fast code is tested against."""
