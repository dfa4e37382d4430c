"""The machine, and the rates that floors are computed from."""

import platform
import re
from pathlib import Path

import torch

from benchmarks.timing import rates
from pages import Page, table


def run(page: Page, quick: bool) -> None:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = found[1] if found else platform.machine()
    rows = [
        [str(d).removeprefix("torch."), *(r / 1e9 for r in rates(d))] for d in (torch.float32, torch.float64)
    ]
    columns = ["Type", "Matrix product, GFLOP/s", "Exponentials, billion/s", "Memory read, GB/s"]
    setting = f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__.partition('+')[0]}."
    page.put("machine", f"{setting}\n\n{table(columns, rows)}")
