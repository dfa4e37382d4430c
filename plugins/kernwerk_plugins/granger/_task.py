"""The task `granger`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import count
from typing import Annotated, Any, Literal

from kernwerk import Kernel, KernwerkError, Reading, Result, Run, Task, check_choice, find_columns
from kernwerk_plugins.granger._analysis import Form, check_settings, granger
from kernwerk_plugins.granger._data.cleaning import AutoBool
from kernwerk_plugins.granger._data.files import read_groups, read_series
from kernwerk_plugins.granger._report import as_result


@dataclass(kw_only=True)
class _DataOptions(Reading):
    """The keys under `data`. Their defaults are in granger.yaml and reading.yaml."""

    path: str
    time: str | None
    trial: str | None
    groups: str | Mapping[str, Any] | None
    drop: str | Sequence[str]
    transpose: bool


def _check_trainer(trainer: Mapping[str, Any]) -> None:
    """Refuse the trainer settings that this task cannot use. The framework starts the processes."""
    for key in trainer:
        check_choice("trainer setting for granger:", key, ["accelerator", "devices", "num_nodes"])
    if (accelerator := trainer.get("accelerator", "cpu")) not in ("auto", "cpu"):
        raise KernwerkError(f"granger runs on the CPU, not on {accelerator!r}. Use trainer.accelerator=cpu.")


class Granger(Task):
    """Find which series help to predict which others, at a chosen false discovery rate."""

    divisible = True
    written_files = ("edges.csv", "nodes.csv", "graph.graphml", "graph.svg")

    def __init__(
        self,
        data: Annotated[dict[str, Any], _DataOptions],
        lags: int | Literal["auto"] = "auto",
        fdr: float = 0.05,
        kernels: Sequence[Kernel] | None = None,
        form: Form = "auto",
        output_kernel: Literal["learn", "identity"] = "learn",
        remove_offsets: AutoBool = "auto",
        remove_evoked: AutoBool = "auto",
        trainer: dict[str, Any] | None = None,
    ) -> None:
        _check_trainer(trainer or {})
        check_settings(lags, fdr, form, output_kernel, remove_offsets, remove_evoked)
        for key in data:
            check_choice("data setting", key, [field.name for field in fields(_DataOptions)])
        if data["path"] in ("???", None):
            raise KernwerkError("granger needs data.path=FILE, a table with a column for each series.")
        check_choice("value for data.transpose:", data["transpose"], [True, False])
        self._source = _DataOptions(**data)
        self._settings: dict[str, Any] = {
            "lags": lags,
            "fdr": fdr,
            "kernels": kernels,
            "form": form,
            "output_kernel": output_kernel,
            "remove_offsets": remove_offsets,
            "remove_evoked": remove_evoked,
        }

    def run(self, run: Run) -> Result:
        source = self._source
        frame = read_series(str(source.path), source.transpose, source)
        dropped = source.drop if isinstance(source.drop, list) else [source.drop]
        frame = frame.drop(columns=find_columns(frame, [str(name) for name in dropped]))
        groups = source.groups
        if groups is not None and not isinstance(groups, Mapping):
            groups = read_groups(str(groups), list(frame.columns))
        steps = count(1)
        found = granger(
            frame,
            time=source.time,
            trial=source.trial,
            groups=groups,
            progress=lambda stage: run.progress(next(steps), None, stage),
            ranks=run.ranks,
            **self._settings,
        )
        total = next(steps)
        run.progress(total, total, "done")
        if run.ranks.index == 0:
            found.save(run.folder)
        return as_result(found, str(source.path))
