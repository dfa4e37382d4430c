"""Starts commands as real processes, and watches them through /proc."""

import os
import re
import signal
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
    return re.sub(r"\[Gloo\] Rank .*\n", "", output)  # Torch 2.9 prints that for each rank.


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
