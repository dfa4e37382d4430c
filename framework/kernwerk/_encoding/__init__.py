"""From a table's columns, with their text, dates and gaps, to the numbers that a model takes."""
