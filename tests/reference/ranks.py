"""Runs a function on real processes, joined by gloo."""

import gc
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import redirect_stderr
from datetime import timedelta
from io import StringIO
from itertools import count as counter
from pathlib import Path
from runpy import run_path

import torch

from reference.plots import blank_plots

_RUNS = counter()


def on_ranks(function, count=2, seconds=300):
    """What `function(ranks)` returns on each rank. It must stand at the top level of its file."""
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    usual = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": paths}
    # Rank 0 is never a fork, so ranks that rely on the order of a set of strings disagree.
    environments = [usual | {"PYTHONHASHSEED": "random"}, *[usual] * (count - 1)]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-P", "-m", __name__, function.__code__.co_filename, function.__name__]
        processes = [
            subprocess.Popen([*command, folder, str(index), str(count)], env=environment)
            for index, environment in enumerate(environments)
        ]
        try:
            assert [process.wait(seconds) for process in processes] == [0] * count
        finally:
            for process in processes:
                process.kill()
        return [torch.load(Path(folder, f"{index}.pt"), weights_only=False) for index in range(count)]


def run_on(ranks, overrides):
    """The exit code and stderr of `kernwerk train`, on the processes of `on_ranks` as if under torchrun.

    Each run makes a process group of its own, so that of `on_ranks` is gone afterwards.
    """
    from kernwerk.__main__ import main

    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    gc.collect()
    gc.freeze()  # Each run ends with a collection, which then passes over all that was there before it.
    name, store = str(next(_RUNS)), torch.distributed.FileStore(f"{sys.argv[3]}/ports")
    if ranks.index == 0:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        store.set(name, str(port))
    places = {"RANK": ranks.index, "LOCAL_RANK": ranks.index, "GROUP_RANK": 0}
    sizes = {"WORLD_SIZE": ranks.count, "LOCAL_WORLD_SIZE": ranks.count}
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.get(name).decode()}
    os.environ.update({key: str(value) for key, value in (places | sizes | address).items()})
    with redirect_stderr(StringIO()) as printed, blank_plots():
        return main(overrides.split()), printed.getvalue()


if __name__ == "__main__":
    from kernwerk import Ranks

    gc.set_threshold(50_000)  # As in a run: collections cost much once torch is loaded.
    file, name, folder, index, count = sys.argv[1:]
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=120), world_size=int(count), rank=int(index)
    )
    torch.save(run_path(file)[name](Ranks.current()), Path(folder, f"{index}.pt"))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    gc.collect()  # A Trainer's cycles hold the group, whose threads must end before Python does.
    gc.freeze()  # Or Python's exit would spend over a second on the objects of torch and Lightning.
