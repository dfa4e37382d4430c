"""A job's wandb run, from `wandb.init` to `finish`: online if that works, and else offline."""

import _thread
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernwerk._config.components import flatten
from kernwerk._errors import KernwerkError
from kernwerk._runs.folder import METRICS
from kernwerk._runs.loggers.exit_codes import exit_code
from kernwerk._runs.loggers.wandb_failures import reason, upload_advice, warn, within
from kernwerk._runs.loggers.wandb_identity import Identity, default_labels
from kernwerk._runs.loggers.wandb_options import WandbOptions

if TYPE_CHECKING:
    from kernwerk._runs.loggers.wandb_logger import GuardedWandbLogger

_TEARDOWN_SECONDS = 5


@contextmanager
def opened_wandb(
    options: WandbOptions, identity: Identity, config: dict[str, Any], folder: Path
) -> Iterator["GuardedWandbLogger | None"]:
    """The logger, or None if wandb does not even work offline."""
    logger, code, refused = None, 0, False
    if options.mode != "disabled":
        identity.store(folder)
    try:
        with _stop_button() as stop:
            try:
                logger = _start(options, identity, config, folder.absolute(), stop)
            except Exception as error:
                warn(f"This run is not logged to wandb, which failed ({reason(error)}).")
            yield logger
    except BaseException as error:
        code = exit_code(error)
        if logger and identity.resumed and isinstance(error, KernwerkError) and not logger.has_logged():
            # A refused resume=true must not mark a finished run as failed, now or at `wandb sync`.
            code, refused = (0 if (folder / METRICS).exists() else 1), True
        raise
    finally:
        if logger:
            logger.finish(code)
        _teardown(code)
        if logger and refused and logger.experiment.offline:
            shutil.rmtree(logger.experiment.settings.sync_dir, ignore_errors=True)


def _start(
    options: WandbOptions, identity: Identity, config: dict[str, Any], folder: Path, stop: Callable[[], None]
) -> "GuardedWandbLogger":
    import wandb

    from kernwerk._runs.loggers.wandb_logger import GuardedWandbLogger

    flat = flatten(config)  # Under `wandb agent`, a swept `loss` would displace a nested one.
    labels = default_labels(config, folder, identity.sweep) | options.labels

    def set_up(mode: Any) -> wandb.Settings:
        chosen = {} if mode == "auto" else {"mode": mode}
        settings = wandb.setup(wandb.Settings(silent=True, console="off", stop_fn=stop, **chosen)).settings
        # Not as arguments of init, which ignores them in a sweep, and would keep what a -m job inherits.
        settings.run_id, settings.sweep_id = identity.run_id, identity.sweep
        if identity.sweep:
            settings.project = settings.project or labels.get("project")
            settings.entity = settings.entity or labels.get("entity")
        else:
            settings.sweep_param_path = None
        return settings

    def init(**limits: Any) -> wandb.Run:
        # A resumed run keeps its config until the task has accepted the new one.
        how: dict[str, Any] = {"resume": "allow"} if identity.resumed else {"config": flat}
        return wandb.init(dir=folder, settings=limits, **labels, **how)

    def offline(because: str) -> wandb.Run:
        set_up("offline")
        run = init()
        warn(f"{because}, so this run is logged offline. {upload_advice(run)}")
        return run

    seconds, earlier = options.timeout, set(folder.glob("wandb/run-[0-9]*"))
    if set_up(options.mode).mode in ("offline", "dryrun", "disabled"):
        run = init()
    elif not wandb.login(prompt=False, verify=False):
        run = offline("There is no wandb login")
    else:
        try:
            limits = {"init_timeout": seconds, "finish_timeout": seconds, "finish_timeout_raises": True}
            run = within(seconds, lambda: init(**limits))
            print(f"wandb run:  {run.url or run.id}", file=sys.stderr)
        except Exception as error:
            _teardown(1)
            for empty in set(folder.glob("wandb/run-[0-9]*")) - earlier:
                shutil.rmtree(empty, ignore_errors=True)
            run = offline(f"wandb failed ({reason(error)})")
    return GuardedWandbLogger(run, options, folder, flat if identity.resumed else {})


def _teardown(code: int) -> None:
    """End wandb's service, so that the next job reads its settings anew and the exit does not wait."""
    with suppress(Exception):
        import wandb

        wandb.run = None  # A `finish` that fails leaves it.
        within(_TEARDOWN_SECONDS, lambda: wandb.teardown(code))


@contextmanager
def _stop_button() -> Iterator[Callable[[], None]]:
    """A function by which wandb's thread interrupts the main one, even where Ctrl-C is ignored."""
    pressed, ended, main = threading.Event(), threading.Event(), threading.main_thread()

    def stop() -> None:
        if ended.is_set():
            return
        pressed.set()
        if sys.platform == "win32":
            _thread.interrupt_main()
        elif main.ident:
            signal.pthread_kill(main.ident, signal.SIGINT)  # This also ends a blocking system call.

    def interrupt_if_pressed(*_: object) -> None:
        if pressed.is_set():
            raise KeyboardInterrupt

    ignored = threading.current_thread() is main and signal.getsignal(signal.SIGINT) is signal.SIG_IGN
    if ignored:
        signal.signal(signal.SIGINT, interrupt_if_pressed)
    try:
        yield stop
    finally:
        ended.set()
        if ignored:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
