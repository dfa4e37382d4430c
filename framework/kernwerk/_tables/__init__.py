"""Reading tables, and taking columns out of them by name."""

from kernwerk._tables.columns import class_indices, find_columns, numeric_columns
from kernwerk._tables.reading import Reading, read_table

__all__ = ["Reading", "class_indices", "find_columns", "numeric_columns", "read_table"]
