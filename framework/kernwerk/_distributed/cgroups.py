"""The memory that Linux's control groups leave to this process."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class _Version(NamedTuple):
    #: As /proc/self/cgroup names it.
    controller: str
    limits: tuple[str, ...]
    usage: str
    #: The keys of memory.stat for what the kernel gives up before it kills: mostly the cache of files.
    reclaimable: tuple[str, ...]


# By the type of the file system. Above memory.high a process is not killed, but all but stopped.
_VERSIONS = {
    "cgroup": _Version(
        "memory",
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
    "cgroup2": _Version(
        "",
        ("memory.max", "memory.high"),
        "memory.current",
        ("active_file", "inactive_file", "slab_reclaimable"),
    ),
}


def cgroup_headrooms(process: Path = Path("/proc/self")) -> Iterator[int]:
    """The bytes left under each limit of the process's own group and of its ancestors."""
    for folder, version in _groups(process):
        stat = dict(line.split() for line in _lines(folder / "memory.stat"))
        limits = [line for name in version.limits for line in _lines(folder / name)]
        limits.append(stat.get("hierarchical_memory_limit", "max"))  # Of ancestors that a container hides.
        used = sum(map(int, _lines(folder / version.usage)))
        used -= sum(int(stat.get(key, 0)) for key in version.reclaimable)
        yield from (int(limit) - max(used, 0) for limit in limits if limit != "max")


def _groups(process: Path) -> Iterator[tuple[Path, _Version]]:
    memberships = (line.split(":", 2) for line in _lines(process / "cgroup"))
    paths = {name: path for _, names, path in memberships for name in names.split(",")}
    for mount in _lines(process / "mountinfo"):
        place, _, system = mount.partition(" - ")
        version = _VERSIONS.get(system.partition(" ")[0])
        if version is None or version.controller not in paths:
            continue
        # A container's mount shows only the part of the hierarchy below `root`.
        (root, point), own = place.split()[3:5], Path(paths[version.controller])
        for group in (own, *own.parents):
            if group.is_relative_to(root):
                yield Path(point) / group.relative_to(root), version


def _lines(file: Path) -> list[str]:
    with suppress(OSError):  # Not Linux, or a group without the memory controller.
        return file.read_text(errors="surrogateescape").splitlines()
    return []
