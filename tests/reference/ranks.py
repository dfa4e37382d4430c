"""Runs a function on real processes, joined by gloo."""

import os
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path
from runpy import run_path

import torch


def on_ranks(function, count=2):
    """What `function(ranks)` returns on each rank. It must stand at the top level of its file."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, function.__code__.co_filename, function.__name__, folder]
        processes = [subprocess.Popen([*command, str(i), str(count)], env=environment) for i in range(count)]
        try:
            assert [process.wait(300) for process in processes] == [0] * count
        finally:
            for process in processes:
                process.kill()
        return [torch.load(Path(folder, f"{index}.pt"), weights_only=False) for index in range(count)]


def run_on(ranks, overrides):
    """`kernwerk train` on ranks that are running already."""
    from kernwerk._config.composition import compose, resolve_config
    from kernwerk._config.schemas import primary_config, store_schemas
    from kernwerk._registry.discovery import lookup
    from kernwerk._runs.execution import execute

    store_schemas()
    words = overrides.split()
    execute(resolve_config("train", compose(primary_config(lookup("task", "train")), words), words), ranks)


if __name__ == "__main__":
    from kernwerk import Ranks

    file, name, folder, index, count = sys.argv[1:]
    sys.path[0] = str(Path(__file__).parents[1])
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=120), world_size=int(count), rank=int(index)
    )
    torch.save(run_path(file)[name](Ranks.current()), Path(folder, f"{index}.pt"))
    torch.distributed.destroy_process_group()
