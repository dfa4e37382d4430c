"""Turns an allocation that failed in spite of the guards into a short error."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from kernwerk._errors import KernwerkError

# These have no type of their own. Under `ulimit -v`, loading a library or starting a thread can fail too.
_ALLOCATION_FAILURE = re.compile(
    r"can't allocate memory|not enough memory|std::bad_alloc|CUDA error: out of memory|\w+_ALLOC_FAILED"
    r"|failed to map segment|can't start new thread|Failed to launch worker thread"
)
_REQUESTED_SIZE = re.compile(r"(?:allocate|of size) (\d+\.?\d*) ?([KMGTPE]iB)?")


@contextmanager
def short_memory_errors() -> Iterator[None]:
    """Turn an allocation that failed in spite of the guards into a short error."""
    try:
        yield
    except Exception as error:
        # Also as the cause of another error, whose message would blame a file or a model.
        cause: BaseException | None = error
        while cause is not None and not _is_failed_allocation(cause):
            cause = cause.__cause__
        if cause is None:
            raise
        raise KernwerkError(_describe_failed_allocation(cause)) from error


def _is_failed_allocation(error: BaseException) -> bool:
    return (
        isinstance(error, MemoryError | torch.OutOfMemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (not isinstance(error, KernwerkError) and _ALLOCATION_FAILURE.search(str(error)) is not None)
    )


def _describe_failed_allocation(error: BaseException) -> str:
    detail = ""
    size, reason = _REQUESTED_SIZE.search(str(error)), _ALLOCATION_FAILURE.search(str(error))
    if size:
        amount = f"{size[1]} {size[2]}" if size[2] else f"{float(size[1]) / 1e9:.3g} GB"
        detail = f" on a request for {amount}"
    elif reason:
        detail = f" ({reason[0]})"
    where, more = "The job", "allow it more (ulimit, SLURM's --mem, the container's limit)"
    if "CUDA" in str(error):
        where, more = "The GPU", "trainer.accelerator=cpu"
    return f"{where} ran out of memory{detail}. Use a smaller model, batch or data set, or {more}."
