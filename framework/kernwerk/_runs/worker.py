"""One rank of a job that Kernwerk has started: `python -m kernwerk._runs.worker FOLDER PORT`."""

import atexit
import multiprocessing
import os
import pickle
import socket
import sys
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path

from kernwerk._runs import terminal
from kernwerk._runs.job import execute
from kernwerk._runs.launch import (
    CONFIG_FILE,
    ERRORS_FILE,
    LOOPBACK,
    NO_GROUP,
    PEER_LOST,
    GroupStartError,
    PeerLostError,
    process_group,
    requested_devices,
)
from kernwerk._runs.stopping import INTERRUPTED, TERMINATED

# The launcher stops all ranks when one exits. This delay lets rank 0 hit and log the same error.
_SECONDS_FOR_FIRST_RANK = 5


def main(folder: Path) -> int:
    terminal.escape_unprintable()
    config = pickle.loads((folder / CONFIG_FILE).read_bytes())
    try:
        with warnings.catch_warnings(action="ignore"):  # The parent has warned of broken plugins.
            devices = requested_devices(config)
        with terminal.short_warnings(), process_group(devices, f"file://{folder / 'store'}") as ranks:
            execute(config, ranks)
    except KeyboardInterrupt:
        return INTERRUPTED
    except PeerLostError:
        return PEER_LOST
    except SystemExit as error:
        return TERMINATED if error.code == TERMINATED else _report(error, folder)
    except Exception as error:
        return _report(error, folder)
    return 0


def _report(error: BaseException, folder: Path) -> int:
    line = terminal.one_line(error)
    with (folder / ERRORS_FILE).open("a", encoding="utf-8") as errors:
        errors.write(f"{line}\n")
    if isinstance(error, GroupStartError):
        return NO_GROUP
    if os.environ["RANK"] != "0":
        time.sleep(_SECONDS_FOR_FIRST_RANK)
    return 1


def _end_with_parent(port: int) -> None:
    """Exit when the parent dies. It never accepts the connection, so `recv` blocks until then."""
    with suppress(OSError), socket.create_connection((LOOPBACK, port), None) as connection:
        connection.recv(1)
    _exit_at_once(1)


def _exit_at_once(code: int) -> None:
    """Exit without cleanup, in which the process group would wait for dead ranks."""
    try:
        for child in multiprocessing.active_children():  # A DataLoader's workers.
            child.terminate()
        sys.stdout.flush()
    finally:
        os._exit(code)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, args=[int(sys.argv[2])], daemon=True).start()
    exit_code = main(Path(sys.argv[1]))
    if exit_code == 0:
        atexit._run_exitfuncs()
    # Also after success: a thread of torch's that wakes while Python shuts down aborts the process.
    _exit_at_once(exit_code)
