"""Runs a task from its config: processes, sweeps, loggers, the report and the terminal."""
