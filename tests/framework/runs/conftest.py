import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from kernwerk_plugins.solvers import Gradient
from reference import rank_task


@pytest.fixture
def tasks(tmp_path_factory, add_site, monkeypatch):
    """Installs the tasks of reference/rank_task.py, here and for the processes that a test starts."""
    site = tmp_path_factory.mktemp("site")
    record = site / "rank_task-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: rank_task\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[kernwerk]\nrank_task = reference.rank_task\n")
    add_site(site)
    for folder in site, Path(rank_task.__file__).parents[1]:
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


@pytest.fixture
def job(tasks, kernwerk, monkeypatch):
    """Runs the command line with a task that calls `body(run)`, which may return the result."""

    def run(*words, body=lambda run: None, out="a", task="script"):
        monkeypatch.setattr(rank_task.Script, "body", staticmethod(body))
        return kernwerk(task, *words, out=out)

    return run


@pytest.fixture
def slow_steps(monkeypatch):
    """Each gradient step seems to take an hour, so a checkpoint follows it. One can be interrupted."""

    def step(self, batch):
        steps.count += 1
        if steps.count == steps.interrupt_at:
            raise KeyboardInterrupt
        return usual_step(self, batch)

    steps, usual_step, usual_clock = (
        SimpleNamespace(count=0, interrupt_at=None),
        Gradient.step,
        time.monotonic,
    )
    monkeypatch.setattr(Gradient, "step", step)
    monkeypatch.setattr(time, "monotonic", lambda: usual_clock() + 3600 * steps.count)
    return steps
