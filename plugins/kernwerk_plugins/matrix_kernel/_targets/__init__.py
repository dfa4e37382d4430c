"""What is done to the targets before a fit."""
