"""Benchmark data sets with a distribution shift, and the user's own table or images."""

from kernwerk import Dataset, hookimpl
from kernwerk_plugins.datasets._bike import Bike
from kernwerk_plugins.datasets._image_folder import ImageFolder
from kernwerk_plugins.datasets._multi_output import Leaves, Stocks
from kernwerk_plugins.datasets._rotated import Digits, RotatedMNIST
from kernwerk_plugins.datasets._rows import TableRows
from kernwerk_plugins.datasets._synthetic import Synthetic
from kernwerk_plugins.datasets._table import Table

__all__ = [
    "Bike",
    "Digits",
    "ImageFolder",
    "Leaves",
    "RotatedMNIST",
    "Stocks",
    "Synthetic",
    "Table",
    "TableRows",
]


@hookimpl
def register_datasets() -> dict[str, type[Dataset]]:
    return {
        "bike": Bike,
        "digits": Digits,
        "image_folder": ImageFolder,
        "leaves": Leaves,
        "rotated_mnist": RotatedMNIST,
        "stocks": Stocks,
        "synthetic": Synthetic,
        "table": Table,
    }
