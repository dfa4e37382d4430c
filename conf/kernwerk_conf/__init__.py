"""Kernwerk's Hydra configs, and the default plugin names, which the core itself does not contain."""

#: What `kernwerk.fit` uses unless it is given a solver.
DEFAULT_SOLVER = "gradient"

#: The model, loss and solver of the baseline in a regression's report.
RIDGE = {"model": "linear", "loss": "mse", "solver": {"_name_": "least_squares", "alpha": "auto"}}

#: The components that the contracts use for a required setting. A single one gets the first.
EXAMPLE_COMPONENTS = {
    "kernel": ["rbf", "laplacian"],
    "loss": ["mse", "mae"],
    "model": ["linear"],
    "solver": ["gradient"],
    "data": ["synthetic"],
}
