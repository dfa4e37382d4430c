"""Data sets with a source and a target distribution, and the user's own table."""

from kernwerk import Dataset, hookimpl
from kernwerk_plugins.datasets._bike import Bike
from kernwerk_plugins.datasets._rotated import Digits, RotatedMNIST
from kernwerk_plugins.datasets._synthetic import Synthetic
from kernwerk_plugins.datasets._table import Table

__all__ = ["Bike", "Digits", "RotatedMNIST", "Synthetic", "Table"]


@hookimpl
def register_datasets() -> dict[str, type[Dataset]]:
    return {
        "bike": Bike,
        "digits": Digits,
        "rotated_mnist": RotatedMNIST,
        "synthetic": Synthetic,
        "table": Table,
    }
