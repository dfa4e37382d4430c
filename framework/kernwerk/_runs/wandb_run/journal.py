"""The job's side: writes the journal, and watches over the process that sends it."""

import _thread
import json
import os
import shlex
import shutil
import subprocess
import sys
import threading
import warnings
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from kernwerk._errors import KernwerkWarning

# Run by its path, because importing it from the package would import torch.
_SENDER = Path(__file__).with_name("sender.py")
# The journal's first entry says what these would, where they apply to this job.
_WITHHELD = ("WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH", "WANDB_SERVICE")


class Journal:
    """Writing never waits for wandb. If the sender fails, a second one logs the whole journal offline."""

    def __init__(self, folder: Path, start: dict[str, Any]) -> None:
        self._folder, self._start = folder / "wandb", start
        self._path = self._folder / f"journal-{start['init']['id']}-{os.getpid()}.jsonl"
        self._log = self._folder / "sender.log"
        self._cautions: SimpleQueue[str] = SimpleQueue()
        self._watcher = threading.Thread(target=self._deliver, daemon=True)
        self._sender: subprocess.Popen[bytes] | None = None
        self._ended = self._unwritable = self.is_open = False

    def open(self) -> None:
        if not self.is_open:
            self.is_open = True
            self._append("start", self._start)
            self._watcher.start()

    def write(self, kind: str, value: Any) -> None:
        self.open()
        self._append(kind, value)
        self._warn()

    def close(self, exit_code: int) -> None:
        """Waits for the sender, each of whose steps has a time limit."""
        self._ended = True
        self.write("finish", exit_code)
        self._watcher.join()
        self._warn()

    def _append(self, kind: str, value: Any) -> None:
        if self._unwritable:
            return
        try:
            with self._path.open("w" if kind == "start" else "a", encoding="utf-8") as file:
                file.write(json.dumps([kind, value], default=_plain) + "\n")
        except OSError as error:
            self._unwritable = True
            self._cautions.put(f"Logging to wandb has stopped ({error}). The run goes on.")
            if self._sender is not None:
                self._sender.kill()

    def _warn(self) -> None:
        while not self._cautions.empty():
            warnings.warn(self._cautions.get(), KernwerkWarning, stacklevel=2)

    def _deliver(self) -> None:
        earlier = self._attempts()
        first = self._send(self._start["mode"])
        if "done" not in first and not self._unwritable:
            second = self._send("offline", because=first["failed"])
            if "done" not in second:
                self._cautions.put(
                    f"This run is not logged, because wandb failed ({second['failed']}). "
                    f"Its figures are in {self._path}, and details in {self._log}."
                )
                return
            for name in self._attempts() - earlier - {Path(second["folder"]).name}:
                shutil.rmtree(self._folder / name, ignore_errors=True)  # The second holds all that it had.
        with suppress(OSError):
            self._path.unlink()

    def _attempts(self) -> set[str]:
        return {path.name for path in self._folder.glob("*run-[0-9]*")}

    def _send(self, mode: str, because: str | None = None) -> dict[str, str]:
        """Run one sender to its end, and return what it said."""
        said = {"failed": "its process ended"}
        try:
            with self._log.open("ab") as log, self._spawn(mode, log) as self._sender:
                if self._unwritable:
                    self._sender.kill()
                for line in self._sender.stdout or ():
                    kind, text = json.loads(line)
                    said[kind] = text
                    self._react(kind, text, because)
        except (OSError, ValueError) as error:
            said["failed"] = str(error)
        return said

    def _spawn(self, mode: str, log: Any) -> subprocess.Popen[bytes]:
        environment = {name: value for name, value in os.environ.items() if name not in _WITHHELD}
        if mode != "auto":
            environment["WANDB_MODE"] = mode
        return subprocess.Popen(
            [sys.executable, "-P", str(_SENDER), str(self._path.absolute())],
            stdin=subprocess.PIPE,  # It closes when the job dies, which is how the sender learns of a kill.
            stdout=subprocess.PIPE,
            stderr=log,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the job, which then has an exit code to send.
        )

    def _react(self, kind: str, text: str, because: str | None) -> None:
        if kind == "folder" and because is not None:
            self._cautions.put(
                f"wandb failed ({because}), so this run is logged offline. "
                f"Upload it later with {_sync(text)}."
            )
        elif kind == "incomplete":
            command = _sync("--include-online", text)
            self._cautions.put(f"wandb's server did not get all of this run. Upload it later with {command}.")
        elif kind == "caution":
            self._cautions.put(text)
        elif kind == "url":
            print(f"wandb run:  {text}", file=sys.stderr)
        elif kind == "stop" and not self._ended:  # The stop button of wandb's web page.
            _thread.interrupt_main()


def _sync(*arguments: str) -> str:
    return f"`wandb sync {shlex.join(arguments)}`"


def _plain(value: Any) -> Any:
    """Tasks hand over tensors and NumPy numbers as well."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
