"""The baselines that HSIC is compared with."""
