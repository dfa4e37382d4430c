"""Flipped bits and full disks."""

import resource
import shutil
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest
import torch

from kernwerk import KernwerkError, load, read_tensors, write_csv
from kernwerk._runs.tracking import tracking
from kernwerk_plugins.models._torchvision import _read

STORED = Path(__file__).parents[2] / "stored"
RIDGE = "data=table data.path=train.csv data.target=y data.drop=kind model=linear solver=least_squares"


def flip(file, position, bit=0):
    content = bytearray(Path(file).read_bytes())
    content[position] ^= 1 << bit
    Path(file).write_bytes(content)


def flip_in_a_tensor(file):
    with zipfile.ZipFile(file) as archive:
        tensor = max((archive.read(name) for name in archive.namelist() if "/data/" in name), key=len)
    flip(file, Path(file).read_bytes().index(tensor) + len(tensor) // 2)


@pytest.mark.parametrize("run", ["format_1/mlp", "format_2/hsic", "format_3/images"])
def test_a_flipped_bit_is_refused_in_each_format(run):
    shutil.copytree(STORED / run, "run")
    flip_in_a_tensor("run/model.ckpt")
    torch.load("run/model.ckpt")  # torch sees nothing wrong.
    for read in (load, _read):
        with pytest.raises(KernwerkError, match=r"model\.ckpt is damaged"):
            read(Path("run/model.ckpt"))


@pytest.mark.slow
def test_a_damaged_run_is_not_resumed_but_can_be_replaced(kernwerk, table):
    first = kernwerk(RIDGE, out="a").metrics
    flip_in_a_tensor("a/model.ckpt")
    assert "is damaged" in kernwerk(RIDGE, "resume=true", out="a").error
    assert kernwerk(RIDGE, "overwrite=true", out="a").metrics == first


def test_no_bit_of_a_tensors_entry_in_the_index_changes_it_silently():
    tensor = torch.randn(50)
    torch.save(tensor, "t.pt")
    name = Path("t.pt").read_bytes().rindex(b"t/data/0")
    for position in range(name - 46, name + 8):
        for bit in (0, 4):
            flip("t.pt", position, bit)
            with suppress(KernwerkError):
                assert torch.equal(read_tensors("t.pt"), tensor), (position - name, bit)
            flip("t.pt", position, bit)


def test_a_file_without_checksums_opens():
    torch.save(torch.ones(3), "old.pt", _use_new_zipfile_serialization=False)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.ones(3), "fast.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert read_tensors("old.pt").tolist() == read_tensors("fast.pt").tolist() == [1, 1, 1]


@contextmanager
def room_for(size):
    """No file can grow beyond this many bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with patch("sys.dont_write_bytecode", True):  # Python would keep a cut-off .pyc file.
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("size", [100, 3000])
def test_a_save_to_a_full_disk_names_the_file_and_keeps_the_old_one(size):
    model = load(STORED / "format_2/hsic")
    writes = {
        "model.ckpt": lambda: model.save("a", overwrite=True),
        "t.csv": lambda: write_csv(pd.DataFrame({"a": range(2000)}), "a/t.csv"),
    }
    for name, write in writes.items():
        write()
        before = contents("a")
        with pytest.raises(KernwerkError, match=f"^Cannot write to a/{name}: ") as caught, room_for(size):
            write()
        assert isinstance(caught.value, OSError)
        assert contents("a") == before


@pytest.mark.parametrize(
    "more",
    [
        "resume=true",
        "overwrite=true logger=csv",
        "overwrite=true logger=tensorboard",
        "overwrite=true callbacks=[checkpoint] solver.validation_fraction=0.2",
    ],
)
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.slow
def test_a_full_disk_is_one_line_and_costs_nothing_of_the_run(more, kernwerk, table):
    kernwerk(RIDGE, "logger=csv", out="a")
    before = contents("a")
    with room_for(200):
        failed = kernwerk(RIDGE, more, out="a")
    assert failed.error.startswith("error: Cannot write to /")
    assert "Traceback" not in failed.err
    assert contents("a") == before


@pytest.mark.parametrize("name", ["model.ckpt", "report.html"])
def test_a_file_of_a_run_is_named_when_it_finds_no_room(name, kernwerk, table):
    Path("a").mkdir()
    Path(f"a/.{name}.partial").symlink_to("/dev/full")
    assert f"/a/{name}: No space left on device" in kernwerk(RIDGE, out="a").error
    assert not Path("a/metrics.json").exists()


@pytest.mark.slow
def test_a_sweep_on_a_full_disk_names_its_folder(kernwerk, table):
    with room_for(200):
        failed = kernwerk("-m", RIDGE, "seed=0,1", out="s")
    assert failed.error.startswith(f"error: Cannot write to {failed.folder}")


def test_a_csv_log_keeps_its_rows_when_a_new_column_finds_no_room(tmp_path):
    with tracking({"resume": True, "logger": {"_name_": "csv"}}, tmp_path) as tracker:
        tracker.log({"error": 4}, 1)
        with pytest.raises(KernwerkError, match=r"metrics\.csv"), room_for(5):
            tracker.log({"new": 3}, 2)
        assert pd.read_csv("csv/metrics.csv")["error"].tolist() == [4]
