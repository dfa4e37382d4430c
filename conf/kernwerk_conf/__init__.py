"""Kernwerk's Hydra configs, and the default plugin names, which the core itself does not contain."""

#: What `kernwerk.fit` uses unless it is given a solver.
DEFAULT_SOLVER = "gradient"

#: What a stack of fits minimises in a warm start.
WARM_START_LOSS = {"_name_": "mse"}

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


#: Built-in names that a stored run may mean a plugin's component by. Each has the last checkpoint format in
#: which a plugin could have it, and the settings of the built-in component, if that format had one too.
TAKEN_NAMES: dict[tuple[str, str], tuple[int, str | None]] = {
    ("loss", "group_dro"): (1, None),
    ("model", "trees"): (1, None),
    ("solver", "anchor"): (1, None),
    ("solver", "boosting"): (1, None),
    ("data", "image_folder"): (
        3,
        "path test_path classes size mean std transform augment train_transform holdout workers",
    ),
    ("kernel", "curl_free"): (3, ""),
    ("kernel", "delta"): (3, None),
    ("kernel", "divergence_free"): (3, ""),
    ("kernel", "matern"): (3, "sigma learnable median_factor momentum nu"),
    ("loss", "coral"): (3, None),
    ("loss", "binary_cross_entropy"): (3, None),
    ("loss", "feature_hsic"): (3, "feature_kernel residual_kernel estimator rank fused"),
    ("loss", "group_hsic"): (3, "base weight feature_kernel estimator rank fused"),
    ("loss", "irm"): (3, None),
    ("loss", "mmd"): (3, None),
    ("loss", "vrex"): (3, None),
    ("model", "torchvision"): (3, "name weights freeze feature_layer"),
    ("model", "vector_field"): (3, "kind kernels weights bandwidths"),
    ("solver", "vector_field"): (3, "lam cv route rank memory_gb tol max_iter validation_fraction"),
    ("task", "export"): (3, None),
}
