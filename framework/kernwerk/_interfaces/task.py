"""What a task implements, what it is given, and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from kernwerk._distributed.ranks import Ranks
from kernwerk.report import Block, Table


@dataclass(frozen=True)
class Run:
    """What the framework passes to `Task.run`.

    Attributes:
        folder: The run folder. It exists already, and the task may write its own files there. If they might
            replace an earlier run's or the user's, this is a subfolder, whose files move up at the end.
        seed: The run's seed.
        config: The whole config, with every default filled in.
        resume: Whether the task should continue an earlier attempt, if the folder holds one.
        log: `log(metrics, step)` sends a mapping of metrics to the loggers.
        progress: `progress(done, total, text)` updates the progress bar. `total` is None if it is unknown.
        ranks: The processes that run this task together. Only rank 0 may write to the folder.
        loggers: The run's Lightning loggers, for a task that has a `Trainer`. Empty except on rank 0.
    """

    folder: Path
    seed: int
    config: dict[str, Any]
    resume: bool
    log: Callable[[Mapping[str, float], int], None]
    progress: Callable[[int, int | None, str], None]
    ranks: Ranks = field(default_factory=Ranks)
    loggers: Sequence[Any] = ()
    #: The keys that the command line sets, even to their defaults.
    _overridden: Sequence[str] = ()


@dataclass(frozen=True)
class Result:
    """What a task returns. The framework writes it to the run folder and the loggers.

    Attributes:
        title: The report's title.
        metrics: Finite numbers by name, which are stored in `metrics.json`.
        summary: The table that is printed at the end, and comes first in the report.
        blocks: The report's further tables, plots and notes.
        notes: Sentences to print and report with the summary.
        row_files: The files of `Run.folder` that hold single rows of the data. A logger gets them only on
            request.
        printed: Tables that are printed after the summary. To report one too, also put it into `blocks`.
    """

    title: str
    metrics: dict[str, float]
    summary: Table
    blocks: list[Block] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    row_files: Sequence[str] = ()
    printed: Sequence[Table] = ()


class Task(ABC):
    """Base class of `kernwerk` subcommands. The constructor's parameters are the config's top-level keys.

    Attributes:
        divisible: The task can run on several ranks. It must then have a `trainer` setting, from which the
            framework starts `Run.ranks`.
        written_files: Glob patterns of the files that the task writes to `Run.folder`. A run is refused if a
            file of the user's matches one. They are deleted when overwrite=true replaces the run.
        lists_all_files: The task writes nothing but `written_files` and `model.ckpt`. Only then does it work
            directly in a folder that holds the user's files. Otherwise it works in a subfolder there.
        identity_keys: The dotted keys, beside `seed`, that must be unchanged for resume=true to go on.
        objectives: The metrics by which a sweep ranks its jobs by default. The first that they have is used.
        headline_metrics: The metrics that a sweep's printed table shows beside its objective.
    """

    divisible: ClassVar[bool] = False
    written_files: ClassVar[tuple[str, ...]] = ()
    lists_all_files: ClassVar[bool] = False
    identity_keys: ClassVar[tuple[str, ...]] = ("data", "model", "loss", "solver")
    objectives: ClassVar[tuple[str, ...]] = ("validation/accuracy", "validation/mse")
    headline_metrics: ClassVar[tuple[str, ...]] = (
        "source/accuracy",
        "source/mse",
        "target/accuracy",
        "target/mse",
    )

    @classmethod
    def place(cls, trainer: dict[str, Any]) -> dict[str, Any]:
        """The `trainer` keys from which a divisible task's ranks are started, given those of the user.

        Override it to say what `accelerator=auto` means. By default that takes the GPUs.
        """
        return trainer

    @abstractmethod
    def run(self, run: Run) -> Result:
        """Run the task, and return its metrics and the content of its report. Every rank calls this."""
