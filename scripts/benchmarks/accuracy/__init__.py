"""One module for each section of docs/results.md, each with `run(page, quick)`."""
