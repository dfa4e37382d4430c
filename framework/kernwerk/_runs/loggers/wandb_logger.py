"""Lightning's `WandbLogger` on a run that has started, with warnings in place of wandb's errors."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import wandb
from pytorch_lightning.loggers import WandbLogger

from kernwerk._interfaces.task import Result
from kernwerk._runs.loggers import wandb_content
from kernwerk._runs.loggers.wandb_failures import reason, upload_advice, warn, within
from kernwerk._runs.loggers.wandb_options import WandbOptions

_GRACE_SECONDS = 10  # For wandb to close its files, once it has given up on the server.
_FAILED_UPLOAD = re.compile(rb'"level":"ERROR[^"]*","msg":"[^"]*(filestream|artifact|upload)', re.IGNORECASE)


class GuardedWandbLogger(WandbLogger):
    def __init__(self, run: wandb.Run, options: WandbOptions, folder: Path, config: dict[str, Any]) -> None:
        """`config` is logged with the first metrics, by when the task has accepted it."""
        super().__init__(experiment=run, save_dir=folder, project=run.project)
        self._options, self._folder, self._pending_config = options, folder, config
        self._limit = None if run.offline else options.timeout
        self._has_warned = False
        run.define_metric("step", hidden=True)
        run.define_metric("*", step_metric="step")

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        try:
            self._log_config()
            # wandb drops rows whose own step goes back, as it does after a kill. A column may go back.
            super().log_metrics(metrics if step is None else {"step": step, **metrics})
        except Exception as error:
            if not self._has_warned:
                warn(f"wandb failed ({reason(error)}), so its run lacks metrics. Training goes on.")
            self._has_warned = True

    def summarise(self, result: Result, step: int) -> None:
        run = self.experiment
        if run.disabled:
            return
        try:
            self._log_config()
            run.summary.update(result.metrics)
            panels = wandb_content.panels(result)
            within(self._limit, lambda: run.log(panels))  # Each table is an artifact, which asks the server.
            if self._options.checkpoint:
                artifact = wandb_content.artifact(self._folder, run.id)
                within(self._limit, lambda: run.log_artifact(artifact))
        except Exception as error:
            warn(f"wandb failed ({reason(error)}), so the report and files are only in {self._folder}.")
            return
        if run.sweep_id and not run.offline:
            self._check_sweep_objective()

    def has_logged(self) -> bool:
        """In this attempt, by whichever way."""
        with suppress(Exception):
            return within(_GRACE_SECONDS, lambda: self.experiment.step > self.experiment.starting_step)
        return True

    def finish(self, exit_code: int) -> None:
        """`finalize` leaves the run open, for what the job logs after its Trainer has ended."""
        run = self.experiment
        try:
            within(self._limit and self._limit + _GRACE_SECONDS, lambda: run.finish(exit_code=exit_code))
        except Exception as error:
            warn(f"wandb could not finish this run ({reason(error)}). {upload_advice(run)}")
            return
        # When the server refuses an upload, wandb finishes as usual and says so only in its log.
        log = Path(run.settings.log_internal)
        if not (run.offline or run.disabled) and log.exists() and _FAILED_UPLOAD.search(log.read_bytes()):
            warn(f"wandb's server did not get all of this run. {upload_advice(run)}")

    def _log_config(self) -> None:
        if self._pending_config:
            self.log_hyperparams(self._pending_config)
            self._pending_config = {}

    def _check_sweep_objective(self) -> None:
        run = self.experiment
        path = f"{run.entity}/{run.project}/{run.sweep_id}"
        try:
            name = within(self._limit, lambda: wandb.Api().sweep(path).config["metric"]["name"])
            reported = within(self._limit, lambda: run.summary.get(name) is not None)
        except Exception:  # Only a warning depends on it.
            return
        if name.startswith(("target/", "source/")):
            warn(
                f"The wandb sweep optimises {name}, so its best run is chosen on test rows and its "
                "metrics flatter it. Optimise a validation/ metric."
            )
        if not reported:
            warn(f"The wandb sweep optimises {name}, which this run lacks.")
