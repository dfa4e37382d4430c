from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from kernwerk._distributed.ranks import Ranks
from kernwerk.report import Block, Table


@dataclass(frozen=True)
class Run:
    """What the host gives a task to work with."""

    #: Exists already. The task may write its own files here.
    folder: Path
    seed: int
    #: The whole config, with every default filled in.
    config: dict[str, Any]
    #: The folder may hold an earlier attempt, which the task should continue.
    resume: bool
    #: log(figures, step) sends figures to the logger.
    log: Callable[[Mapping[str, float], int], None]
    #: progress(done, total, remark) moves the progress bar. The total is None while it is unknown.
    progress: Callable[[int, int | None, str], None]
    #: The processes that run this task side by side. Only the first may write to the folder.
    ranks: Ranks = field(default_factory=Ranks)
    #: The run's Lightning loggers, for a task that has a `Trainer`. Only the first rank has any.
    loggers: Sequence[Any] = ()


@dataclass(frozen=True)
class Result:
    """What a task hands back. The host writes it to the run folder and the logger."""

    title: str
    metrics: dict[str, float]
    #: Printed at the end, and first in the report.
    summary: Table
    blocks: list[Block] = field(default_factory=list)
    #: Sentences to print and report with the summary.
    notes: list[str] = field(default_factory=list)


class Task(ABC):
    """A command of `kernwerk`. Its constructor's parameters are the top-level keys of its config."""

    #: The task has a `trainer` setting, and works on the `Run.ranks` that the host starts for it.
    divisible: ClassVar[bool] = False

    @abstractmethod
    def run(self, run: Run) -> Result:
        """Do the work."""
