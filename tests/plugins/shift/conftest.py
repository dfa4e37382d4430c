from contextlib import contextmanager

import pytest

from kernwerk import Problem


@pytest.fixture
def count_fits(monkeypatch):
    """A context that lists each fit as it begins, and presses Ctrl-C once `stop` have begun."""
    begin = Problem.__init__

    @contextmanager
    def counting(stop=None):
        made = []

        def counted(problem, *args, **kwargs):
            if len(made) == stop:
                raise KeyboardInterrupt
            begin(problem, *args, **kwargs)
            made.append(problem.seed)

        with monkeypatch.context() as patch:
            patch.setattr(Problem, "__init__", counted)
            yield made

    return counting
