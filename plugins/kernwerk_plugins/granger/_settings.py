"""The settings of an analysis, and their checks."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from kernwerk import KernwerkError, check_choice, check_count, check_number, group_columns

AutoBool = bool | Literal["auto"]
Form = Literal["auto", "additive", "joint"]


@dataclass(frozen=True)
class Settings:
    """As in `granger`."""

    lags: int | Literal["auto"] = "auto"
    fdr: float = 0.05
    form: Form = "auto"
    output_kernel: Literal["learn", "identity"] = "learn"
    remove_offsets: AutoBool = "auto"
    remove_evoked: AutoBool = "auto"
    remove_outliers: AutoBool = "auto"
    seasons: Any = "auto"
    trends: AutoBool = "auto"
    transform: Any = None
    causes: Any = None
    forbidden: Any = None
    min_gain: float | None = None
    stability: int = 0

    def __post_init__(self) -> None:
        exhaust_iterators(self)
        if isinstance(self.lags, str):
            check_choice("lags", self.lags, ["auto"])
        else:
            check_count("lags", self.lags)
        check_number("fdr", self.fdr, lambda rate: 0 < rate < 1, "between 0 and 1")
        check_choice("form", self.form, ["auto", "additive", "joint"])
        check_choice("output_kernel", self.output_kernel, ["learn", "identity"])
        for name in ("remove_offsets", "remove_evoked", "remove_outliers", "trends"):
            check_choice(f"value for {name}:", getattr(self, name), ["auto", True, False])
        for period in self.periods:
            check_number(
                "seasons", period, lambda n: 2 <= n < np.inf, "auto, false, or periods of 2 steps or more"
            )
        for steps in self.transform.values() if isinstance(self.transform, Mapping) else [self.transform]:
            for step in as_names(steps):
                check_choice("transform", step, ["log", "diff", "rank"])
        if self.min_gain is not None:
            check_number("min_gain", self.min_gain, lambda share: 0 <= share < 1, "a share from 0 to below 1")
        check_count("stability", self.stability, least=0)
        if not all(_is_list(pair) and len(pair) == 2 for pair in self._forbidden):
            raise KernwerkError("forbidden must be a list of pairs, as in [[cause, effect]].")

    @property
    def searches_seasons(self) -> bool:
        return self.seasons is True or (isinstance(self.seasons, str) and self.seasons == "auto")

    @property
    def periods(self) -> list[float]:
        """The seasons that were given."""
        if self.searches_seasons or self.seasons is False or self.seasons is None:
            return []
        return list(self.seasons) if _is_list(self.seasons) else [self.seasons]

    @property
    def _forbidden(self) -> list[Any]:
        return [] if self.forbidden is None else list(self.forbidden) if _is_list(self.forbidden) else [None]

    def allowed(self, nodes: Sequence[str]) -> np.ndarray:
        """(causes, effects): the edges that may exist. A node's own past always may."""
        allowed = np.full((len(nodes), len(nodes)), self.causes is None)
        if self.causes is not None:
            allowed[matching("causes", self.causes, nodes)] = True
        for pair in self._forbidden:
            ends = (matching("forbidden", end, nodes) for end in pair)
            allowed[np.ix_(*ends)] = False
        np.fill_diagonal(allowed, True)
        if allowed.sum() == len(nodes):
            raise KernwerkError("causes and forbidden leave no edge to look for. Allow at least one.")
        return allowed


def exhaust_iterators(frozen: Any) -> None:
    """Make lists of fields such as zip(causes, effects), which could be read only once."""
    vars(frozen).update(
        {name: [*value] for name, value in vars(frozen).items() if isinstance(value, Iterator)}
    )


def matching(setting: str, given: Any, names: Sequence[str]) -> list[int]:
    """The positions that names, patterns or positions stand for."""
    try:
        return group_columns(setting, given, names, numbers_name=True)
    except KernwerkError as error:
        raise KernwerkError(re.sub(f"(?i)the group '{setting}'", setting, str(error))) from None


def as_names(given: Any) -> list[str]:
    return [] if given is None else [*map(str, given)] if _is_list(given) else [str(given)]


def _is_list(value: Any) -> bool:
    return np.iterable(value) and not isinstance(value, str | Mapping)
