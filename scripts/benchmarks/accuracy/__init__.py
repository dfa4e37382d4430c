"""The sections that measure accuracy, each with `run(page, quick)`."""
