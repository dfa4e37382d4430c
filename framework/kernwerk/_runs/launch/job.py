"""Runs one job: in this process, or in one for each device."""

import warnings
from pathlib import Path
from typing import Any

from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError, KernwerkWarning
from kernwerk._runs.execution import execute
from kernwerk._runs.launch.elastic import run_on_ranks
from kernwerk._runs.launch.environment import restarted
from kernwerk._runs.launch.group import GroupStartError, devices_of
from kernwerk._runs.replacing import was_interrupted


def run_job(config: dict[str, Any], ranks: Ranks, requeued: bool = False) -> None:
    """Run a job to its end.

    Args:
        config: The resolved config.
        ranks: The ranks of an external launcher, or this process alone.
        requeued: The job is known to have been started before, even if no variable says so.
    """
    folder = Path(str(config["out"])).expanduser()
    if ranks.first(ranks.index == 0 and (requeued or restarted()) and was_interrupted(folder, config)):
        config = config | {"resume": True, "overwrite": False}
    devices = devices_of(config)
    if devices.processes == ranks.count:
        execute(config, ranks)
    elif devices.nodes > 1:
        raise KernwerkError(
            f"trainer.num_nodes={devices.nodes} needs a launcher on each node: srun, or "
            f"`torchrun --nnodes={devices.nodes} ... -m kernwerk ...`."
        )
    else:
        try:
            run_on_ranks(config, devices)
        except GroupStartError as error:
            if config["trainer"]["devices"] != "all":
                raise
            warnings.warn(f"This job falls back to one process. {error}", KernwerkWarning, stacklevel=2)
            execute(config | {"trainer": config["trainer"] | {"devices": 1}}, ranks)
