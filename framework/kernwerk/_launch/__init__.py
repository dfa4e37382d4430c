"""From a settled config to the processes that run it: one job, or a sweep of them."""
