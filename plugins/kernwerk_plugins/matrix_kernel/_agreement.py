"""Ways for ranks to share work and end with the same values, or the same refusal."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from kernwerk import KernwerkError, Ranks

T = TypeVar("T")
Item = TypeVar("Item")


def on_each(ranks: Ranks, work: Callable[[], T]) -> list[T]:
    """What every rank's work returns. If one refuses, all do, so that none is left waiting."""
    if ranks.count == 1:
        return [work()]
    return [_unpacked(outcome) for outcome in ranks.collect(_attempt(work))]


def divided(ranks: Ranks, work: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
    """The result for each item, in order. Each is computed by one rank."""
    parts = on_each(ranks, lambda: [work(item) for item in items[ranks.share(len(items))]])
    return [result for part in parts for result in part]


def on_one(ranks: Ranks, work: Callable[[], T]) -> T:
    """For whatever is branched on: machines that round differently could else part ways."""
    outcome: T | KernwerkError = ranks.first(None if ranks.index else _attempt(work))
    return _unpacked(outcome)


def _attempt(work: Callable[[], T]) -> T | KernwerkError:
    try:
        return work()
    except KernwerkError as error:
        return error


def _unpacked(outcome: T | KernwerkError) -> T:
    if isinstance(outcome, KernwerkError):
        raise outcome
    return outcome
