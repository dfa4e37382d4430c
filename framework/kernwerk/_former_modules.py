"""Aliases for moved modules, so that pickles from earlier releases still load."""

import sys
from importlib import import_module

_MOVED = {
    "_calibration": "_prediction.calibration",
    "_encoding": "_tables",
    "_encoding.encoding": "_tables.encoding",
    "_encoding.features": "_tables.features",
    "_offset": "_prediction.offset",
    "_predictor": "_prediction.predictor",
    "_ranks": "_distributed.ranks",
    "_scaling": "_data.scaling",
}

sys.modules.update({f"kernwerk.{old}": import_module(f"kernwerk.{new}") for old, new in _MOVED.items()})
