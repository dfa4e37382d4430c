"""From held-out predictions to a verdict and a report."""
