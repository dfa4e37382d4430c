"""A table's cell for a figure that was measured several times."""

import pandas as pd


def with_spread(values: pd.Series, decimals: int) -> str:
    """The mean, and the standard deviation where there is more than one value."""
    mean = f"{values.mean():.{decimals}f}"
    return f"{mean} ± {values.std():.{decimals}f}" if len(values) > 1 else mean
