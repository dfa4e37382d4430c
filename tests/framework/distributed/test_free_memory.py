import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from kernwerk._distributed import memory
from kernwerk._distributed.cgroups import cgroup_headrooms

CPU, MIB = torch.device("cpu"), 2**20
V1 = {"memory.limit_in_bytes": 900, "memory.usage_in_bytes": 500}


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
        ("cgroup2", "0::/a", "/", {"a": {"memory.max": "max", "memory.current": 100}}, None),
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
def test_what_cgroups_leave(kind, member, root, groups, least, tmp_path):
    (tmp_path / "cgroup").write_text(member)
    mounts = f"1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:3 {root} {tmp_path}/fs rw shared:4 - {kind} none rw"
    (tmp_path / "mountinfo").write_text(mounts)
    for group, files in groups.items():
        (folder := tmp_path / "fs" / group).mkdir(parents=True)
        for name, content in files.items():
            (folder / name).write_text(f"{content}\n")
    assert min(cgroup_headrooms(tmp_path), default=None) == least


def test_a_system_without_cgroups_sets_no_limit(tmp_path):
    assert not list(cgroup_headrooms(tmp_path))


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
def test_the_tightest_limit_counts_and_ranks_share_all_but_ulimit(limits, alone, each_of_two, monkeypatch):
    rlimits = {getattr(psutil, name): size * MIB for name, size in limits.items() if "RLIMIT" in name}
    process = SimpleNamespace(
        memory_info=lambda: SimpleNamespace(rss=100 * MIB, data=200 * MIB, vms=3000 * MIB),
        rlimit=lambda kind: (rlimits.get(kind, psutil.RLIM_INFINITY), psutil.RLIM_INFINITY),
    )
    monkeypatch.setattr(psutil, "Process", lambda: process)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=8000 * MIB))
    monkeypatch.setattr(memory, "cgroup_headrooms", lambda: [limits.get("cgroup", 10**6) * MIB])
    for name in (*memory._SLURM_UNITS, "SLURM_CPUS_ON_NODE", "SLURM_GPUS_ON_NODE"):
        monkeypatch.setenv(name, limits.get(name, ""))
    assert [memory.free_memory(CPU, sharers) / MIB for sharers in (1, 2)] == [alone, each_of_two]


UNDER_A_LIMIT = """
import resource, psutil, pytest, torch
from kernwerk._distributed.memory import free_memory

for kind, field in (resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data"):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (getattr(psutil.Process().memory_info(), field) + 2 * 10**8, before[1]))
    free = free_memory(torch.device("cpu"))
    bytes(int(0.9 * free))
    pytest.raises(MemoryError, bytes, int(1.1 * free))
    resource.setrlimit(kind, before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="psutil reads limits only there")
def test_the_kernel_grants_what_is_called_free_and_no_more():
    subprocess.run([sys.executable, "-c", UNDER_A_LIMIT], check=True)
