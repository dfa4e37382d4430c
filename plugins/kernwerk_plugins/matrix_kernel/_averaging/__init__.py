"""What is averaged with block descent's fit: kernel ridge regressions with a learned metric."""
