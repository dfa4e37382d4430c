"""One module for each published result, each with `run(page, folder, quick)`."""
