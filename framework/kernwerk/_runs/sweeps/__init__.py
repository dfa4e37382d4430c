"""Multirun: which jobs are done, and which is the best."""
