"""Flipped bits and full disks."""

import shutil
import zipfile
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
import torch

from kernwerk import KernwerkError, fit, load, read_tensors, write_csv
from reference.processes import room_for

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
    for read in (load, read_tensors):
        with pytest.raises(KernwerkError, match=r"model\.ckpt is damaged"):
            read(Path("run/model.ckpt"))


def test_damaged_weights_are_refused():
    shutil.copytree(STORED / "format_3/images", "run")
    flip_in_a_tensor("run/model.ckpt")
    images = [(torch.rand(3, 32, 32), index % 2) for index in range(20)]
    with pytest.raises(KernwerkError, match=r"model\.ckpt is damaged"):
        fit(images, {"_name_": "torchvision", "weights": "run"}, "cross_entropy")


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


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.slow
def test_a_full_disk_is_one_line_and_costs_nothing_of_the_run(kernwerk, table):
    kernwerk(RIDGE, "logger=csv", out="a")
    before = contents("a")
    beyond_the_config = Path("a/config.yaml").stat().st_size + 500
    for size, more in [
        (200, "resume=true"),
        (200, "overwrite=true"),
        (beyond_the_config, "overwrite=true logger=csv"),
        (beyond_the_config, "overwrite=true logger=tensorboard"),
        (beyond_the_config, "overwrite=true callbacks=[checkpoint] solver.validation_fraction=0.2"),
    ]:
        with room_for(size):
            failed = kernwerk(RIDGE, more, out="a")
        assert failed.error.startswith("error: Cannot write to /"), more
        assert size == 200 or "config.yaml" not in failed.error
        assert "Traceback" not in failed.err
        assert contents("a") == before, more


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
