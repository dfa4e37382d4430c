"""Runs one job: in this process, or in one for each device."""

from pathlib import Path
from typing import Any

from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._runs.execution import execute
from kernwerk._runs.launch.elastic import run_on_ranks
from kernwerk._runs.launch.environment import was_restarted
from kernwerk._runs.launch.group import GroupStartError, requested_devices
from kernwerk._runs.replacing import was_interrupted
from kernwerk.utils import warn


def run_job(config: dict[str, Any], ranks: Ranks, requeued: bool = False) -> None:
    """Run a job to its end.

    Args:
        config: The resolved config.
        ranks: The ranks of an external launcher, or this process alone.
        requeued: The job is known to have been started before, even if no variable says so.
    """
    may_continue = ranks.index == 0 and (requeued or was_restarted())
    if ranks.first(may_continue and was_interrupted(Path(str(config["out"])).expanduser(), config)):
        config = config | {"resume": True, "overwrite": False}
    devices = requested_devices(config)
    if devices.processes == ranks.count:
        execute(config, ranks)
        return
    if devices.nodes > 1:
        raise KernwerkError(
            f"trainer.num_nodes={devices.nodes} needs a launcher on each node: srun, or "
            f"`torchrun --nnodes={devices.nodes} ... -m kernwerk ...`."
        )
    try:
        run_on_ranks(config, devices)  # Each of them calls `execute`.
    except GroupStartError as error:
        if config["trainer"]["devices"] != "all":
            raise
        warn(f"This job falls back to one process. {error}")
        execute(config | {"trainer": config["trainer"] | {"devices": 1}}, ranks)
