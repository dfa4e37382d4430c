"""Kernwerk's Hydra configs, and the default plugin names, which the core itself does not contain."""

#: What `kernwerk.fit` uses unless it is given a solver.
DEFAULT_SOLVER = "gradient"

#: The components that the contracts use for a required setting. A single one gets the first.
EXAMPLE_COMPONENTS = {
    "kernel": ["rbf", "laplacian"],
    "loss": ["mse", "mae"],
    "model": ["linear"],
    "solver": ["gradient"],
    "data": ["synthetic"],
}
