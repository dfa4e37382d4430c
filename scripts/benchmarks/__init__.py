"""One module for each section of scripts/benchmark.py, each with `run(page, quick)`."""
