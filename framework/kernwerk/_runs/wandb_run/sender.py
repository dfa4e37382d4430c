"""A program that follows a journal and tells wandb. It imports nothing of Kernwerk.

It answers in lines of JSON, [kind, text]. Whatever wandb itself prints goes to the standard error.
"""

import base64
import json
import os
import re
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

_LOCAL_SECONDS = 120  # For steps that need no server. An import from a cluster's file system can be slow.
_GRACE_SECONDS = 10  # For wandb to close its files, once it has given up on the server.
_KILLED = 137
_FAILED_UPLOAD = re.compile(rb'"level":"ERROR[^"]*","msg":"[^"]*(filestream|artifact|upload)', re.IGNORECASE)


class Sender:
    def __init__(self, journal: Path) -> None:
        self._journal = journal
        self._answers = os.dup(1)  # wandb's service inherits descriptor 1, and may outlive this process.
        os.dup2(2, 1)
        self._job_died = threading.Event()
        self._objective: str | None = None
        self._reported: set[str] = set()
        self._lookup = threading.Thread(target=self._look_up_objective, daemon=True)
        threading.Thread(target=self._watch_job, daemon=True).start()

    def send(self) -> NoReturn:
        try:
            for kind, value in self._entries():
                getattr(self, f"_{kind}")(value)
        except BaseException as error:
            traceback.print_exc()
            self._give_up(str(error).strip().partition("\n")[0][:200] or type(error).__name__)
        self._say("done")
        if self._job_died.is_set():
            self._journal.unlink(missing_ok=True)
        os._exit(0)

    def _entries(self) -> Iterator[tuple[str, Any]]:
        with self._journal.open("rb") as file:
            line = b""
            while True:
                job_died = self._job_died.is_set()
                line += file.readline()
                if line.endswith(b"\n"):
                    kind, value = json.loads(line)
                    yield kind, value
                    if kind == "finish":
                        return
                    line = b""
                elif job_died:
                    yield "finish", _KILLED
                    return
                else:
                    self._job_died.wait(0.05)

    def _start(self, start: dict[str, Any]) -> None:
        self._timeout, sys.argv = start["timeout"], start["argv"]
        if start["sweep"]:  # The way of `wandb agent`: the environment names the run and its project.
            os.environ.update(WANDB_SWEEP_ID=start["sweep"], WANDB_RUN_ID=start["init"].pop("id"))
            for key in ("project", "entity"):
                if key in start["init"]:
                    os.environ.setdefault(f"WANDB_{key.upper()}", start["init"].pop(key))
        with self._local_limit():
            import wandb

            mode: Any = wandb.setup().settings.mode  # What WANDB_MODE or `wandb offline` asked for.
            config = {**_swept(start["swept"]), **start["config"]}
        self._online = mode not in ("offline", "dryrun", "disabled")
        settings = wandb.Settings(
            console="off",
            quiet=True,
            program=start["argv"][0],
            x_stats_pid=start["pid"],
            stop_fn=lambda: self._say("stop"),
            finish_timeout_raises=True,
        )
        with self._server_limit():
            if self._online and not wandb.login(prompt=False, verify=False):
                self._online, mode = False, "offline"
                self._say(
                    "caution",
                    "There is no wandb login, so this run is logged offline. "
                    "Upload it later with `wandb sync`.",
                )
        settings.finish_timeout = self._timeout if self._online else 0
        with self._server_limit():
            self._run = wandb.init(**start["init"], mode=mode, config=config, settings=settings)
            self._run.define_metric("step", hidden=True)
            self._run.define_metric("*", step_metric="step")
        self._say("folder", self._run.settings.sync_dir)
        if self._online:
            self._say("url", self._run.url or self._run.id)
            if start["sweep"]:
                self._lookup.start()

    def _log(self, figures: dict[str, float]) -> None:
        self._reported.update(figures)
        with self._server_limit():
            self._run.log(figures)

    def _summary(self, metrics: dict[str, float]) -> None:
        self._reported.update(metrics)
        with self._server_limit():
            self._run.summary.update(metrics)

    def _report(self, panels: dict[str, dict[str, Any]]) -> None:
        import wandb

        with self._local_limit(), tempfile.TemporaryDirectory() as folder:
            media: dict[str, Any] = {}
            for index, (key, panel) in enumerate(panels.items()):
                if "png" in panel:
                    path = Path(folder, f"{index}.png")
                    path.write_bytes(base64.b64decode(panel["png"]))
                    media[key] = wandb.Image(str(path), caption=panel["caption"])
                else:
                    media[key] = wandb.Table(**panel)
            with self._server_limit():
                self._run.log(media)

    def _artifact(self, content: dict[str, Any]) -> None:
        import wandb

        with self._local_limit():
            artifact = wandb.Artifact(f"{content['type']}-{self._run.id}", content["type"])
            for name, path in content["files"].items():
                artifact.add_file(path, name=name)
        with self._server_limit():
            self._run.log_artifact(artifact)

    def _finish(self, exit_code: int) -> None:
        import wandb

        folder, complete = self._run.settings.sync_dir, True
        if self._lookup.is_alive():
            self._lookup.join(min(self._timeout, _GRACE_SECONDS))
        if self._objective and exit_code == 0 and self._objective not in self._reported:
            self._say("caution", f"The wandb sweep optimises {self._objective}, which this run lacks.")
        seconds = self._timeout + _GRACE_SECONDS if self._online else _LOCAL_SECONDS
        with self._limit(seconds, "it did not finish"):
            try:
                self._run.finish(exit_code=exit_code)
            except TimeoutError:
                complete = False
            wandb.teardown()
        if self._online and not (complete and _no_upload_failed(Path(folder))):
            self._say("incomplete", folder)

    def _look_up_objective(self) -> None:
        import wandb

        run = self._run
        with suppress(Exception):  # Only a warning depends on it.
            sweep = wandb.Api().sweep(f"{run.entity}/{run.project}/{run.sweep_id}")
            name = sweep.config["metric"]["name"]
            if name.startswith(("target/", "source/")):
                self._say(
                    "caution",
                    f"The wandb sweep optimises {name}, so its best run is chosen on test rows and its "
                    "figures flatter it. Optimise a validation/ metric.",
                )
            self._objective = name

    def _watch_job(self) -> None:
        os.read(0, 1)
        self._job_died.set()

    def _local_limit(self) -> AbstractContextManager[None]:
        return self._limit(max(_LOCAL_SECONDS, self._timeout), "it hangs")

    def _server_limit(self) -> AbstractContextManager[None]:
        if not self._online:
            return self._local_limit()
        return self._limit(self._timeout, f"no answer from its server in {self._timeout:g} s")

    @contextmanager
    def _limit(self, seconds: float, reason: str) -> Iterator[None]:
        """wandb's own time limits leave some of its waits out."""
        timer = threading.Timer(seconds, self._give_up, [reason])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _give_up(self, reason: str) -> NoReturn:
        self._say("failed", reason)
        os._exit(1)  # An ordinary exit would wait for wandb. Its service ends with this process.

    def _say(self, kind: str, text: str = "") -> None:
        with suppress(OSError):  # The job may be dead.
            os.write(self._answers, json.dumps([kind, text]).encode() + b"\n")


def _swept(path: str | None) -> dict[str, Any]:
    """A Bayesian search needs each swept key in the config, also `experiment`, which is no setting."""
    import yaml

    if path is None or not Path(path).is_file():
        return {}
    entries = yaml.safe_load(Path(path).read_text(encoding="utf-8"))
    return {key: entry["value"] for key, entry in entries.items() if isinstance(entry, dict)}


def _no_upload_failed(folder: Path) -> bool:
    """When the server refuses an upload, wandb finishes as usual and says so only in its log."""
    log = folder / "logs/debug-internal.log"
    return not log.exists() or not _FAILED_UPLOAD.search(log.read_bytes())


if __name__ == "__main__":
    # A scheduler signals every process of a job. This one must live to send the exit code.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    Sender(Path(sys.argv[1])).send()
