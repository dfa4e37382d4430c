import mmap
import multiprocessing
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from kernwerk import Ranks

CPU, MIB = torch.device("cpu"), 2**20
V1 = {"memory.limit_in_bytes": 900, "memory.usage_in_bytes": 500}
AVAILABLE = 8000 * MIB
SLURM = ("MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU", "CPUS_ON_NODE", "GPUS_ON_NODE")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine without limits, whose /proc/self is `tmp_path`. The function makes up its cgroups."""

    def read_text(path, *arguments, **keywords):
        return usual(
            tmp_path / path.name if path.parent == Path("/proc/self") else path, *arguments, **keywords
        )

    def set_cgroups(kind, member, root, groups):
        (tmp_path / "cgroup").write_text(member)
        mount = f"2 1 0:3 {root} {tmp_path}/fs rw shared:4 - {kind} none rw"
        (tmp_path / "mountinfo").write_text(f"1 0 8:1 / / rw - ext4 /dev/sda rw\n{mount}")
        for group, files in groups.items():
            (folder := tmp_path / "fs" / group).mkdir(parents=True)
            for name, content in files.items():
                (folder / name).write_text(f"{content}\n")

    usual = Path.read_text
    monkeypatch.setattr(Path, "read_text", read_text)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=AVAILABLE))
    for name in SLURM:
        monkeypatch.delenv(f"SLURM_{name}", raising=False)
    return set_cgroups


class TwoOnOneMachine(Ranks):
    def collect(self, value):
        return [value, value]


@pytest.mark.parametrize(
    ("kind", "member", "root", "groups", "least"),
    [
        # The tightest limit is an ancestor's, whose usage includes that of a sibling. Shared memory stays.
        (
            "cgroup2",
            "0::/job/step/task",
            "/",
            {
                "job": {
                    "memory.max": 1000,
                    "memory.current": 900,
                    "memory.stat": "file 350\nshmem 50\nactive_file 100\ninactive_file 200",
                },
                "job/step": {"memory.max": 800, "memory.current": 100},
                "job/step/task": {"memory.max": "max", "memory.current": 100},
                "other": {"memory.max": 1},
            },
            400,
        ),
        ("cgroup2", "0::/", "/", {"": {"memory.max": 900, "memory.high": 700, "memory.current": 100}}, 600),
        ("cgroup2", "0::/a", "/", {"a": {"memory.max": "max", "memory.current": 100}}, AVAILABLE),
        ("cgroup", "5:cpu:/b\n4:memory:/a\n0::/", "/", {"a": V1, "b": {"memory.limit_in_bytes": 1}}, 400),
        # A container, whose mount starts at its own group, below a limit that it cannot see.
        (
            "cgroup",
            "4:memory:/docker/a",
            "/docker/a",
            {"": V1 | {"memory.stat": "hierarchical_memory_limit 600\ntotal_inactive_file 30"}},
            130,
        ),
    ],
)
def test_what_cgroups_leave(kind, member, root, groups, least, machine):
    machine(kind, member, root, groups)
    assert Ranks().free_memory(CPU) == (least, least)


def test_a_system_without_cgroups_sets_no_limit(machine):
    assert Ranks().free_memory(CPU) == (AVAILABLE, AVAILABLE)


@pytest.mark.skipif(sys.platform != "linux", reason="psutil reads limits only there")
@pytest.mark.parametrize(
    ("limits", "alone", "each_of_two"),
    [
        ({}, 8000, 4000),
        ({"cgroup": 600}, 600, 300),
        ({"cgroup": -5}, 0, 0),
        ({"SLURM_MEM_PER_NODE": "1000"}, 900, 400),
        ({"SLURM_MEM_PER_NODE": "0"}, 8000, 4000),
        ({"SLURM_MEM_PER_CPU": "500", "SLURM_CPUS_ON_NODE": "4"}, 1900, 900),
        ({"SLURM_MEM_PER_GPU": "500", "SLURM_GPUS_ON_NODE": "2"}, 900, 400),
        ({"SLURM_MEM_PER_CPU": "500"}, 8000, 4000),
        ({"RLIMIT_AS": 5000}, 2000, 2000),
        ({"RLIMIT_AS": 5000, "RLIMIT_DATA": 1000}, 800, 800),
    ],
)
def test_the_tightest_limit_counts(limits, alone, each_of_two, machine, monkeypatch):
    rlimits = {getattr(psutil, name): size * MIB for name, size in limits.items() if "RLIMIT" in name}
    process = SimpleNamespace(
        memory_info=lambda: SimpleNamespace(rss=100 * MIB, data=200 * MIB, vms=3000 * MIB),
        rlimit=lambda kind: (rlimits.get(kind, psutil.RLIM_INFINITY), psutil.RLIM_INFINITY),
    )
    monkeypatch.setattr(psutil, "Process", lambda: process)
    group = {"memory.max": (limits.get("cgroup", 10**6) + 10) * MIB, "memory.current": 10 * MIB}
    machine("cgroup2", "0::/", "/", {"": group})
    for name in SLURM:
        monkeypatch.setenv(f"SLURM_{name}", limits.get(f"SLURM_{name}", ""))
    assert [size / MIB for size in TwoOnOneMachine().free_memory(CPU)] == [alone, each_of_two]


def allocate_under_limits():
    import resource

    for kind, field in (resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data"):
        before = resource.getrlimit(kind)
        resource.setrlimit(kind, (getattr(psutil.Process().memory_info(), field) + 2 * 10**8, before[1]))
        free, _ = Ranks().free_memory(CPU)
        mmap.mmap(-1, int(0.9 * free), mmap.MAP_PRIVATE).close()
        with pytest.raises(OSError, match="Cannot allocate memory"):
            mmap.mmap(-1, int(1.1 * free), mmap.MAP_PRIVATE)
        resource.setrlimit(kind, before)


@pytest.mark.skipif(sys.platform != "linux", reason="psutil reads limits only there")
def test_the_kernel_grants_what_is_called_free_and_no_more():
    child = multiprocessing.get_context("fork").Process(target=allocate_under_limits)
    child.start()
    child.join()
    assert child.exitcode == 0
