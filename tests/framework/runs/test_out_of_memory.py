import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from kernwerk import KernwerkError
from kernwerk._runs.out_of_memory import short_memory_errors

# More than any address space, so that nothing is allocated.
TOO_MUCH = 2**60


def on_the_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB. GPU 0 has a total of\n8")


def blamed_on_a_file():
    try:
        bytes(TOO_MUCH)
    except MemoryError as error:
        raise KernwerkError("The file is damaged.") from error


@pytest.mark.parametrize(
    ("allocate", "message"),
    [
        (lambda: bytes(TOO_MUCH), r"job ran out of memory\. Use a smaller"),
        (lambda: np.empty(TOO_MUCH, "u1"), "request for 1.00 EiB"),
        (lambda: torch.empty(TOO_MUCH, dtype=torch.uint8), r"request for 1.15e\+09 GB"),
        (lambda: pa.allocate_buffer(TOO_MUCH), r"request for 1.15e\+09 GB"),
        (on_the_gpu, "GPU ran out of memory on a request for 20.00 GiB.*trainer.accelerator=cpu"),
        (blamed_on_a_file, "ran out of memory"),
    ],
)
def test_each_library_s_failed_allocation_is_explained(allocate, message):
    with pytest.raises(KernwerkError, match=message), short_memory_errors():
        allocate()


def test_other_errors_pass():
    with pytest.raises(RuntimeError, match="size"), short_memory_errors():
        torch.ones(2) @ torch.ones(3)


def test_the_command_ends_in_one_line(kernwerk):
    assert "ran out of memory" in kernwerk(f"train model=mlp model.width={2**50}").error


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
@pytest.mark.parametrize(
    ("shape", "command", "message"),
    [
        ((200, 3000), "granger", "3,000 nodes and 200 rows need"),
        ((12_000, 5), "train model=matrix_kernel solver=block_descent solver.route=exact", "An exact fit"),
        ((300, 5), "train model=mlp model.width=100000", "ran out of memory"),
        ((300, 5), "train model=mlp trainer.max_steps=2", None),
    ],
)
def test_under_a_cap_of_5_gb(shape, command, message, tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=shape).round(3)).add_prefix("x")
    table.to_csv(tmp_path / "table.csv", index=False)
    command += " data=table data.target=x0 loss=mse" * command.startswith("train")
    script = f'ulimit -v 5000000; OMP_NUM_THREADS=1 "$0" -m kernwerk {command} data.path=table.csv out=run'
    done = subprocess.run(
        ["bash", "-c", script, sys.executable], cwd=tmp_path, capture_output=True, text=True
    )
    assert "Traceback" not in done.stderr
    assert done.returncode == (message is not None)
    assert message is None or message in done.stderr.splitlines()[-1]
