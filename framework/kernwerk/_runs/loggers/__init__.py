"""The choices of `logger`, as Lightning loggers. Lightning and wandb are imported only once one is chosen."""
