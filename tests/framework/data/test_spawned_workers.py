"""Workers that start anew, as on Windows and macOS."""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from kernwerk import ImagePreprocessing, KernwerkError, LazySplit
from reference.images import write_images

SCRIPT = """
import multiprocessing, torch
from kernwerk import KernwerkError, LazySplit

multiprocessing.set_start_method("spawn", force=True)
try:
    LazySplit([(torch.ones(2), 1.0)] * 4, workers=1).load()
except KernwerkError as error:
    print(error)
"""


@pytest.mark.parametrize(("program", "wanted"), [("mine.py", [0, 0]), ("bin/kernwerk", [2, 1])])
def test_automatic_workers_rerun_no_script_and_start_only_for_a_long_pass(program, wanted, monkeypatch):
    def refuse(loader):
        raise KernwerkError(f"{loader.num_workers} workers")

    write_images("train", 1)
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(sys, "argv", [program])
    rows = ImagePreprocessing(8).split(["train/red/0.png"] * 4000, torch.zeros(4000))
    monkeypatch.setattr(DataLoader, "__iter__", refuse)
    for part, count in zip((rows, rows[:2000]), wanted, strict=True):
        with pytest.raises(KernwerkError, match=f"^{count} workers"):
            next(part.batches())


@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_a_data_set_that_cannot_be_sent_to_a_worker_is_named():
    items = [(torch.ones(2), 1.0)] * 4
    loader = DataLoader(items, 2, num_workers=1, multiprocessing_context="spawn", worker_init_fn=lambda _: 0)
    with pytest.raises(KernwerkError, match="top level of a module"):
        LazySplit(loader)


@pytest.mark.slow
def test_a_script_without_a_guard_is_told_to_add_one():
    Path("script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=300)
    assert 'if __name__ == "__main__"' in done.stdout, done.stderr
