"""What a plugin subclasses. Nothing here imports Hydra, Lightning or wandb."""
