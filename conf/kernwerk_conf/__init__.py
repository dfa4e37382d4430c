"""Kernwerk's Hydra configs, and the other choices among plugins. The core itself knows none by name."""

#: What `kernwerk.fit` uses unless it is given a solver.
DEFAULT_SOLVER = "gradient"

#: What the plugin contracts give a required setting that is a component. The first is the usual choice.
STAND_INS = {
    "kernel": ["rbf", "laplacian"],
    "loss": ["mse", "mae"],
    "model": ["linear"],
    "solver": ["gradient"],
    "data": ["synthetic"],
}
