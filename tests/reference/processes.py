"""Starts commands as real processes, and watches them through /proc."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def started(command, **variables):
    """`python -m COMMAND`."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **variables}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(
        [sys.executable, "-m", *command.split()], env=environment, text=True, **pipes
    ) as job:
        try:
            yield job
        finally:
            job.kill()


def output_of(job, code=0):
    output = job.communicate(timeout=300)[0]
    assert job.returncode == code, output
    return output


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def workers_of(job):
    return [int(pid) for pid in Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False
