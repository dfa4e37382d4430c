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
    try:
        outcome: T | KernwerkError = work()
    except KernwerkError as error:
        outcome = error
    results = []
    for found in ranks.collect(outcome):
        if isinstance(found, KernwerkError):
            raise found
        results.append(found)
    return results


def divided(ranks: Ranks, work: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
    """The result for each item, in order. Each is computed by one rank."""
    parts = on_each(ranks, lambda: [work(item) for item in items[ranks.share(len(items))]])
    return [result for part in parts for result in part]


def on_one(ranks: Ranks, work: Callable[[], T]) -> T:
    """For whatever is branched on: machines that round differently could else part ways."""
    return on_each(ranks, lambda: [] if ranks.index else [work()])[0][0]
