import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from kernwerk import KernwerkError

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
def test_each_library_s_failed_allocation_is_explained_in_one_line(allocate, message, job):
    assert re.search(message, job(body=lambda run: allocate()).error)


def test_other_errors_pass(job):
    with pytest.raises(RuntimeError, match="size"):
        job(body=lambda run: torch.ones(2) @ torch.ones(3))


def test_a_model_that_cannot_be_allocated_ends_in_one_line(kernwerk):
    assert "ran out of memory" in kernwerk(f"data=synthetic model=mlp model.width={2**50}").error


COMMANDS = """
import gc, sys
from kernwerk.__main__ import main

for command in sys.argv[1:]:
    print("exit code", main(command.split()), file=sys.stderr)
assert "wandb" not in sys.modules  # Only logger=wandb pays for it.
gc.freeze()  # Or Python's exit would spend over a second on the objects of torch and Lightning.
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
def test_under_a_cap_of_5_gb_and_without_importing_wandb():
    for name, shape in {"wide": (200, 3000), "long": (12_000, 5), "small": (300, 5)}.items():
        table = pd.DataFrame(np.random.default_rng(0).normal(size=shape).round(3)).add_prefix("x")
        table.to_csv(f"{name}.csv", index=False)
    train = "train data=table data.target=x0 loss=mse"
    exact = "solver=block_descent solver.route=exact"
    errors = {
        f"{train} data.path=small.csv model=mlp trainer.max_steps=2 logger=csv": None,
        "granger data.path=wide.csv": "3,000 nodes and 200 rows need",
        f"{train} data.path=long.csv model=matrix_kernel {exact}": "An exact fit",
        f"{train} data.path=small.csv model=mlp model.width=100000": "ran out of memory",
    }
    capped = ["bash", "-c", 'ulimit -v 5000000; OMP_NUM_THREADS=1 exec "$0" "$@"', sys.executable]
    done = subprocess.run([*capped, "-c", COMMANDS, *errors], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    endings = re.findall(r"(.*\n)?exit code (\d+)\n", done.stderr)
    for (last_line, code), message in zip(endings, errors.values(), strict=True):
        assert int(code) == (message is not None)
        assert message is None or message in last_line
