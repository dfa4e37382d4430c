"""One rank of a job that Kernwerk itself has started: `python -m kernwerk._launch.worker FOLDER INDEX`."""

import os
import pickle
import signal
import sys
import threading
import warnings
from pathlib import Path

from kernwerk._launch.group import devices_of, joined
from kernwerk._launch.job import CONFIG_FILE, ERRORS_FILE
from kernwerk._runs import terminal
from kernwerk._runs.host import execute, unwinding_on_sigterm


def main(folder: Path, index: int) -> int:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The supervisor hears Ctrl-C too, and ends the job.
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    config = pickle.loads((folder / CONFIG_FILE).read_bytes())
    with warnings.catch_warnings(action="ignore"):  # The supervisor has warned of broken plugins.
        devices = devices_of(config)
    try:
        with (
            unwinding_on_sigterm(),
            terminal.short_warnings(),
            joined(devices, f"file://{folder / 'store'}", index) as ranks,
        ):
            execute(config, ranks)
    except Exception as error:
        with (folder / ERRORS_FILE).open("a", encoding="utf-8") as errors:
            errors.write(f"{index} {terminal.one_line(error)}\n")
        return 1
    return 0


def _end_with_supervisor() -> None:
    os.read(sys.stdin.fileno(), 1)  # Nothing is ever sent: this returns when the pipe's other end is gone.
    os._exit(1)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2])))
