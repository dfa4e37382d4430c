"""From a table of series to the lagged regression."""
