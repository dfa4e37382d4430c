"""The ways to compute HSIC and its gradient. Each returns the same result; `_statistic` chooses one."""
