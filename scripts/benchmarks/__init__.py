"""One module for each section of docs/performance.md, each with `run(page, quick)`."""
