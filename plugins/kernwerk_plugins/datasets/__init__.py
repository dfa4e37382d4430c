"""Benchmark data sets with a distribution shift, and the user's own table or images."""

from kernwerk import Dataset, hookimpl
from kernwerk_plugins.datasets._benchmarks import Bike, Digits, Leaves, RotatedMNIST, Stocks, Synthetic
from kernwerk_plugins.datasets._image_folder import ImageFolder
from kernwerk_plugins.datasets._table import Table, TableRows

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
