"""Lightning's `WandbLogger` on the job's own run, with warnings in place of wandb's errors and waits.

A job's exit code and files never depend on wandb. If the server does not answer at the start, the run is
logged offline. If it fails later, training does not wait, and the local files can be synced afterwards.
Calls that a plugin makes on `wandb.run` itself have no such guard.
"""

import glob
import math
import os
import re
import shlex
import shutil
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from io import BytesIO
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeVar

from pytorch_lightning.loggers import WandbLogger

from kernwerk._errors import KernwerkError
from kernwerk._interfaces.task import Result
from kernwerk._prediction.predictor import load
from kernwerk._runs.run_folder import LOG_FILES
from kernwerk._runs.wandb_options import WandbOptions
from kernwerk._storage.folder import CHECKPOINT, CONFIG, METRICS, REPORT, WANDB_ID, final_folder
from kernwerk._storage.writing import write_text
from kernwerk.report import Block, Note, Parity, Table
from kernwerk.report._blocks import format_cell
from kernwerk.utils import warn

T = TypeVar("T")
# The time for wandb to close its files, once it has given up on the server.
_GRACE_SECONDS = 10
# At wandb's default, a killed offline run would lose its last 15 s of metrics.
_FLUSH_SECONDS = 0.1
_MAX_REASON_LENGTH = 200  # About two lines of a warning.
_FAILED_UPLOAD = re.compile(rb'"level":"ERROR[^"]*","msg":"[^"]*(filestream|artifact|upload)', re.IGNORECASE)
_MAX_KEY_LENGTH = 60  # It becomes part of an artifact's name, which may have 128 characters.
_NEVER_UPLOADED = (".*", "wandb/*", REPORT, *LOG_FILES)


@contextmanager
def wandb_session(options: WandbOptions, folder: Path) -> Iterator["RunWandbLogger | None"]:
    """Start a wandb run online, or else offline. Yields None if both fail."""
    if options.mode != "disabled":
        (folder / WANDB_ID).parent.mkdir(exist_ok=True)
        write_text(folder / WANDB_ID, options.run_id + "\n")
    try:
        logger = None
        try:
            # wandb's own files never move, so the `wandb sync` command in a warning stays right.
            logger = RunWandbLogger(_start_run(options, final_folder(folder)), options, folder)
        except Exception as error:
            warn(f"This run is not logged to wandb, which failed ({_reason(error)}).")
        yield logger
    finally:
        _teardown()


def _start_run(options: WandbOptions, folder: Path) -> Any:
    """`wandb.init`, offline if there is no login or the server fails."""
    import wandb

    def set_up(mode: str) -> wandb.Settings:
        chosen: dict[str, Any] = {} if mode == "auto" else {"mode": mode}
        settings = wandb.setup(wandb.Settings(silent=True, console="off", **chosen)).settings
        if "x_transaction_log_flush_interval" in wandb.Settings.model_fields:  # Any x_ setting may go.
            settings.x_transaction_log_flush_interval = _FLUSH_SECONDS
        # Not as arguments of init, which ignores them in a sweep, and would keep what a -m job inherits.
        settings.run_id, settings.sweep_id = options.run_id, options.sweep
        settings.sweep_param_path = settings.sweep_param_path if options.sweep else None
        settings.project = settings.project or options.init.get("project")
        settings.entity = settings.entity or options.init.get("entity")
        return settings

    os.environ.pop("WANDB_SERVICE", None)  # Another process's service could not be ended after a failure.
    if set_up(options.mode).mode in ("offline", "dryrun", "disabled"):
        return wandb.init(dir=folder, **options.init)
    attempts = f"wandb/run-[0-9]*-{glob.escape(options.run_id)}"
    seconds, earlier = options.timeout, set(folder.glob(attempts))
    limits = {"init_timeout": seconds, "finish_timeout": seconds, "finish_timeout_raises": True}
    try:
        reason = "There is no wandb login"
        if _with_timeout(seconds, lambda: wandb.login(prompt=False, verify=False)):
            run = _with_timeout(seconds, lambda: wandb.init(dir=folder, settings=limits, **options.init))
            print(f"wandb run:  {run.url or run.id}", file=sys.stderr)
            return run
    except Exception as error:
        reason = f"wandb failed ({_reason(error)})"
        _teardown()
        for empty in set(folder.glob(attempts)) - earlier:
            shutil.rmtree(empty, ignore_errors=True)
    set_up("offline")
    run = wandb.init(dir=folder, **options.init)
    warn(f"{reason}, so this run is logged offline. {_upload_advice(run)}")
    return run


def _teardown() -> None:
    """End wandb's service, so that the next job reads its settings anew and the exit does not wait."""
    with suppress(Exception):
        import wandb

        wandb.run = None  # A `finish` that hangs leaves it.
        _with_timeout(_GRACE_SECONDS, lambda: wandb.teardown(1))


class RunWandbLogger(WandbLogger):
    def __init__(self, run: Any, options: WandbOptions, folder: Path) -> None:
        super().__init__(experiment=run, save_dir=folder, project=run.project)
        self._options, self._folder = options, folder
        self._timeout = None if run.offline else options.timeout
        self._has_logged = self._has_failed = False
        run.define_metric("step", hidden=True)
        run.define_metric("*", step_metric="step")

    def log_hyperparams(self, params: Any) -> None:
        with self._warn_on_failure("its run lacks the config"):
            super().log_hyperparams(params)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self._has_logged = True
        with self._warn_on_failure("its run lacks metrics from here on"):
            # wandb drops rows whose step decreases, as after a killed run resumes, so the step is a plain
            # column.
            super().log_metrics(metrics if step is None else {"step": step, **metrics})

    def log_task_result(self, result: Result, step: int) -> None:
        run = self.experiment
        if run.disabled:
            return
        with self._warn_on_failure(f"the report and files are only in {final_folder(self._folder)}"):
            run.summary.update(result.metrics)
            panels = _build_panels(result, self._options.rows)
            # Each table is an artifact, which waits for the server.
            _with_timeout(self._timeout, lambda: run.log(panels))
            if self._options.checkpoint:
                withheld = [] if self._options.rows else _find_row_files(result, self._folder)
                for name in withheld:
                    warn(f"{name} holds rows of the data, so it is not uploaded. logger.rows=true allows it.")
                artifact = _build_artifact(self._folder, run.id, withheld)
                _with_timeout(self._timeout, lambda: run.log_artifact(artifact))
        if run.sweep_id and not (run.offline or self._has_failed):
            self._check_sweep_objective()

    def finish(self, exit_code: int, error: BaseException | None) -> None:
        run = self.experiment
        # A refused resume=true must not mark a finished run as failed, now or at `wandb sync`.
        refused = isinstance(error, KernwerkError) and self._options.resumed and not self._has_logged
        if refused and (self._folder / METRICS).exists():
            exit_code = 0
        try:
            _with_timeout(self._timeout and self._timeout + _GRACE_SECONDS, lambda: run.finish(exit_code))
            # When the server refuses an upload, wandb finishes as usual and says so only in its log.
            log = Path(run.settings.log_internal)
            if not (run.offline or run.disabled) and _FAILED_UPLOAD.search(log.read_bytes()):
                warn(f"wandb's server did not get all of this run. {_upload_advice(run)}")
        except Exception as failure:
            warn(f"wandb could not finish this run ({_reason(failure)}). {_upload_advice(run)}")
        if refused and run.offline:
            shutil.rmtree(run.settings.sync_dir, ignore_errors=True)

    @contextmanager
    def _warn_on_failure(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                warn(f"wandb failed ({_reason(error)}), so {consequence}.")
            self._has_failed = True

    def _check_sweep_objective(self) -> None:
        import wandb

        run = self.experiment
        path = f"{run.entity}/{run.project}/{run.sweep_id}"
        try:
            name = _with_timeout(self._timeout, lambda: wandb.Api().sweep(path).config["metric"]["name"])
            value = _with_timeout(self._timeout, lambda: run.summary.get(name))
        except Exception:  # Only a warning depends on it.
            return
        if name.startswith(("target/", "source/")):
            warn(
                f"The wandb sweep optimises {name}, so its best run is chosen on test rows and its "
                "metrics are optimistic. Optimise a validation/ metric."
            )
        if value is None:
            warn(f"The wandb sweep optimises {name}, which this run lacks.")


def _with_timeout(seconds: float | None, call: Callable[[], T]) -> T:
    """Call with a timeout, since wandb's own timeouts do not cover all of its waits."""
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(call())
        except (Exception, SystemExit) as error:  # wandb exits when its service has crashed.
            outcome.set_exception(RuntimeError(_reason(error)))

    thread = threading.Thread(target=work, daemon=True)  # An executor's would be waited for at exit.
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError(f"no answer from its server in {seconds:g} s")
    return outcome.result()


def _reason(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:_MAX_REASON_LENGTH] or type(error).__name__


def _upload_advice(run: Any) -> str:
    command = "wandb sync" if run.offline else "wandb sync --include-online"
    return f"Upload it later with `{command} {shlex.quote(run.settings.sync_dir)}`."


def _build_panels(result: Result, with_rows: bool) -> dict[str, Any]:
    """The report as wandb's tables and images, under keys that are safe in file names."""
    import wandb
    from PIL import Image

    from kernwerk.report._plots import png

    shown = [block for block in (result.summary, *result.blocks) if with_rows or not _has_rows(block)]
    notes = [*result.notes, *(block.text for block in shown if isinstance(block, Note))]
    blocks = [block for block in shown if not isinstance(block, Note)]
    if notes:
        blocks.append(Table("Notes", ["note"], [[note] for note in notes]))
    media: dict[str, wandb.Table | wandb.Image] = {}
    for block in blocks:
        words = "_".join(re.findall("[a-z0-9]+", block.title.lower()))[:_MAX_KEY_LENGTH] or "untitled"
        key = _unique_name(f"report/{words}", list(media))
        if isinstance(block, Table):
            media[key] = _build_table(block)
        else:
            media[key] = wandb.Image(Image.open(BytesIO(png(block))), caption=block.title)
    return media


def _has_rows(block: Block) -> bool:
    return isinstance(block, Parity) or (isinstance(block, Note | Table) and block.has_rows)


def _build_table(block: Table) -> Any:
    import wandb

    names: list[str] = []
    for name in block.columns:
        names.append(_unique_name(str(name), names))
    padded = [[*row, *[None] * len(names)] for row in block.rows]
    columns = [_unify_types([row[index] for row in padded]) for index in range(len(names))]
    return wandb.Table(columns=[*names], data=list(zip(*columns, strict=True)))


def _unify_types(column: Sequence[Any]) -> list[Any]:
    """wandb refuses a column that mixes text and numbers."""
    if all(isinstance(value, Real | None) for value in column):
        numbers = [
            value if value is None else (int if isinstance(value, Integral) else float)(value)
            for value in column
        ]
        if all(value is None or math.isfinite(value) for value in numbers):
            return numbers
    return [None if value is None else format_cell(value) for value in column]


def _unique_name(name: str, taken: list[str]) -> str:
    candidates = [name, *(f"{name}_{number}" for number in range(2, len(taken) + 2))]
    return next(candidate for candidate in candidates if candidate not in taken)


def _find_row_files(result: Result, folder: Path) -> list[str]:
    """The files that an artifact would hold, and that have single rows of the data in them."""
    if not (folder / CHECKPOINT).exists():
        return [*result.row_files]
    # The job has just made this checkpoint, from code that it has already run.
    parts = load(folder, trust=True).model.modules()
    return [CHECKPOINT] if any(getattr(part, "holds_rows", False) for part in parts) else []


def _build_artifact(folder: Path, run_id: str, withheld: Sequence[str]) -> Any:
    """The checkpoint, or else all that the task wrote, with the config and metrics that describe it."""
    import wandb

    if (folder / CHECKPOINT).exists():
        kind, names = "model", [CHECKPOINT, CONFIG, METRICS]
    else:
        started = (folder / WANDB_ID).stat().st_mtime_ns  # With out=. the user's own files lie here too.
        files = [path for path in folder.rglob("*") if path.is_file() and path.stat().st_mtime_ns >= started]
        kind, names = "result", [path.relative_to(folder).as_posix() for path in files]
        names = [name for name in names if not any(fnmatch(name, pattern) for pattern in _NEVER_UPLOADED)]
    artifact = wandb.Artifact(f"{kind}-{run_id}", kind)
    for name in sorted({*names} - {*withheld}):
        artifact.add_file(str(folder / name), name=name)
    return artifact
