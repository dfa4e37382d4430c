"""Starts commands as real processes, watches them through /proc, and limits this one."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch


@contextmanager
def started(command, **variables):
    """`python -m COMMAND`."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **variables}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    # A shell's background job ignores SIGINT, and would hand that on. A handler is not inherited.
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    job = subprocess.Popen([sys.executable, "-m", *command.split()], env=environment, text=True, **pipes)
    signal.signal(signal.SIGINT, usual)
    with job:
        try:
            yield job
        finally:
            job.kill()


def output_of(job, code=0):
    output = job.communicate(timeout=300)[0]
    assert job.returncode == code, output
    return _without_gloo(output)


@contextmanager
def children_output():
    """Yields a file, which gets what the processes that are started in the block print."""
    file, usual = Path("children.txt"), [os.dup(1), os.dup(2)]
    with file.open("w") as target:
        for number in (1, 2):
            os.dup2(target.fileno(), number)
    try:
        yield file
    finally:
        for number, descriptor in enumerate(usual, 1):
            os.dup2(descriptor, number)
            os.close(descriptor)
        file.write_text(_without_gloo(file.read_text()))


def _without_gloo(output):
    return re.sub(r"\[Gloo\] Rank .*\n", "", output)  # Torch 2.9 prints that for each rank.


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def workers_of(job):
    """The ranks that a job has started. Unlike its other children, each leads a session."""
    children = map(int, Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split())
    return [pid for pid in children if os.getsid(pid) == pid]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@contextmanager
def room_for(size):
    """No file of this process can grow beyond this many bytes."""
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with patch("sys.dont_write_bytecode", True):  # Python would keep a cut-off .pyc file.
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
