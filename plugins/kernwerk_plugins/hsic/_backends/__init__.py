"""The back ends that compute HSIC and its gradient. `_statistic` chooses one."""
