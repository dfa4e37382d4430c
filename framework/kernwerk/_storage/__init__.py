"""What is written to disk: the run folder, the checkpoint and CSV files."""
