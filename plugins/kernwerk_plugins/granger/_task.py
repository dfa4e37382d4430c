"""The task `granger`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import count
from typing import Annotated, Any, Literal

from kernwerk import (
    Kernel,
    KernwerkError,
    Reading,
    Result,
    Run,
    Task,
    check_choice,
    check_device,
    find_columns,
)
from kernwerk_plugins.granger._analysis import granger
from kernwerk_plugins.granger._data.files import read_groups, read_series
from kernwerk_plugins.granger._report import as_result
from kernwerk_plugins.granger._settings import AutoBool, Form, Settings


@dataclass(kw_only=True)
class _DataOptions(Reading):
    """The keys under `data`. Their defaults are in granger.yaml and reading.yaml."""

    path: str
    time: str | Sequence[str] | None
    trial: str | None
    features: str | Sequence[str] | None = None
    covariates: str | Sequence[str] | None = None
    groups: str | Mapping[str, Any] | None
    drop: str | Sequence[str]
    transpose: bool


def _device_of(trainer: Mapping[str, Any]) -> str:
    """The framework starts the processes, and makes each one's GPU the current one."""
    for key in trainer:
        check_choice("trainer setting for granger:", key, ["accelerator", "devices", "num_nodes"])
    accelerator = trainer.get("accelerator", "cpu")
    return check_device("auto").type if accelerator == "auto" else "cpu" if accelerator == "cpu" else "cuda"


class Granger(Task):
    """Find which series help to predict which others, at a chosen false discovery rate."""

    divisible = True
    written_files = ("edges.csv", "same_step.csv", "shapes.csv", "nodes.csv", "graph.graphml", "graph.svg")
    lists_all_files = True
    objectives = ("validation/error",)
    headline_metrics = ("graph/selected",)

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
        remove_outliers: AutoBool = "auto",
        transform: Any = None,
        seasons: AutoBool | float | Sequence[float] = "auto",
        trends: AutoBool = "auto",
        causes: str | Sequence[str] | None = None,
        forbidden: Sequence[Sequence[str]] | None = None,
        min_gain: float | None = None,
        stability: int = 0,
        device: str | None = None,
    ) -> None:
        self._device, self._kernels = _device_of(trainer or {}), kernels
        if device is not None:
            self._device = device
        self._settings = Settings(
            lags=lags,
            fdr=fdr,
            form=form,
            output_kernel=output_kernel,
            remove_offsets=remove_offsets,
            remove_evoked=remove_evoked,
            remove_outliers=remove_outliers,
            seasons=seasons,
            trends=trends,
            transform=transform,
            causes=causes,
            forbidden=forbidden,
            min_gain=min_gain,
            stability=stability,
        )
        for key in data:
            check_choice("data setting", key, [field.name for field in fields(_DataOptions)])
        if data["path"] in ("???", None):
            raise KernwerkError("granger needs data.path=FILE, a table with a column for each series.")
        check_choice("value for data.transpose:", data["transpose"], [True, False])
        self._source = _DataOptions(**data)

    def run(self, run: Run) -> Result:
        source = self._source
        frame = read_series(str(source.path), source.transpose, source)
        dropped = source.drop if isinstance(source.drop, list) else [source.drop]
        frame = frame.drop(columns=find_columns(frame, [str(name) for name in dropped]))
        groups = source.groups
        if groups is not None and not isinstance(groups, Mapping):
            groups = read_groups(str(groups), list(frame.columns))
        time = source.time
        if isinstance(time, list) and (bracketed := f"[{','.join(time)}]") in frame:
            time = bracketed  # One column, such as [s], that the command line took for a list.
        steps = count(1)
        found = granger(
            frame,
            time=time,
            trial=source.trial,
            groups=groups,
            features=source.features,
            covariates=source.covariates,
            kernels=self._kernels,
            device=self._device,
            progress=lambda stage: run.progress(next(steps), None, stage),
            ranks=run.ranks,
            **vars(self._settings),
        )
        total = next(steps)
        run.progress(total, total, "done")
        if run.ranks.index == 0:
            found.save(run.folder)
        return as_result(found, str(source.path))
