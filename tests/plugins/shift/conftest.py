from contextlib import contextmanager

import pytest


@pytest.fixture
def count_fits(monkeypatch):
    """A context that lists each fit of a Lightning trainer, and presses Ctrl-C once `stop` are made."""
    from pytorch_lightning import Trainer

    fit = Trainer.fit

    @contextmanager
    def counting(stop=None):
        made = []

        def counted(trainer, *args, **kwargs):
            if len(made) == stop:
                raise KeyboardInterrupt
            made.append(trainer.max_steps)
            return fit(trainer, *args, **kwargs)

        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "fit", counted)
            yield made

    return counting
