"""Runs a task from its config: processes, sweeps, loggers, the report and the terminal."""

# At Python's default of 700, the garbage collector rescans torch's objects many times while libraries load.
GC_THRESHOLD = 50_000
