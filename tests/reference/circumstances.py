"""Puts a run into circumstances that are hard to come by: a Ctrl-C at a given step, or little memory."""

import time
from contextlib import contextmanager
from itertools import count

import psutil
import pytest

from kernwerk_plugins.solvers import Gradient


@contextmanager
def interrupted(*cuts):
    """Ctrl-C in these calls of `Gradient.step`. The three before each take an hour, so the run saves."""
    calls, step, clock, hours = count(), Gradient.step, time.monotonic, []

    def cut_short(self, batch):
        call = next(calls)
        if call in cuts:
            raise KeyboardInterrupt
        if any(0 < cut - call <= 3 for cut in cuts):
            hours.append(3600)
        return step(self, batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Gradient, "step", cut_short)
        patch.setattr(time, "monotonic", lambda: clock() + sum(hours))
        yield


def limit_memory(monkeypatch, free):
    """Let the machine report this many bytes as available."""
    reported = psutil.virtual_memory()._replace(available=free)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: reported)
