"""Starts Python's subprocesses as forks of a server that has imported torch and other large libraries.

That saves each of them several seconds. A fork is a true child of the process that asked for it, and has that
call's arguments, environment, folder and streams. It imports Kernwerk, Lightning and wandb for itself, and
its own subprocesses are forks too. All forks hash strings alike. This needs Linux.
"""

import ctypes
import gc
import importlib
import os
import pickle
import runpy
import signal
import site
import socket
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager
from functools import partial
from itertools import takewhile

LIBRARIES = ("torch", "torch._dynamo", "torchmetrics", "pandas", "sklearn", "numba", "networkx")
# The interpreter and those libraries read such variables once, so a process with other values starts afresh.
READ_AT_START = ("PYTHON", "MKL_", "NUMBA_")
DEFAULT_HANDLERS = {signal.SIGHUP: signal.SIG_DFL, signal.SIGINT: signal.default_int_handler}
PR_SET_CHILD_SUBREAPER = 36

usual_fork_exec = subprocess._fork_exec


@contextmanager
def fork_server():
    """Yields a replacement for `subprocess._fork_exec`, the call by which `Popen` starts a process."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    command = [sys.executable, "-P", __file__, str(theirs.fileno())]
    # Pipes, because the forks keep the server's `sys.stdout`, which would try to seek if it began on a file.
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    environment = os.environ | {"PYTHONPATH": ""}
    with subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()], **streams) as server, ours:
        theirs.close()
        yield partial(fork_exec, ours, start_variables(os.environ))
        server.kill()


def start_variables(environment):
    names = [name for name in environment if name.startswith(READ_AT_START) and name != "PYTHONPATH"]
    return {name: environment[name] for name in names}


def fork_exec(server, variables, *call):
    """Ask the server for the process if it can give one, or else start it as usual. Returns its id."""
    words, _, _, kept_files, folder, assignments, stdin, _, _, stdout, _, stderr, _, _, _, session, *_ = call
    words, environment = [*map(os.fsdecode, words)], dict(os.environ)
    if assignments is not None:
        environment = dict(os.fsdecode(text).split("=", 1) for text in assignments)
    flags = [*takewhile(lambda word: word in ("-P", "-u"), words[1:])]
    program = words[1 + len(flags) :]
    is_plain_python = words[0] == sys.executable and program[:1] in (["-m"], ["-c"])
    passes_files = len(kept_files) > 1  # One is Popen's own.
    if not is_plain_python or passes_files or start_variables(environment) != variables:
        return usual_fork_exec(*call)

    ignored = [number for number in DEFAULT_HANDLERS if signal.getsignal(number) == signal.SIG_IGN]
    request = flags, program, environment, os.path.abspath(folder or "."), ignored, session
    streams = [own if given == -1 else given for own, given in enumerate([stdin, stdout, stderr])]
    with adopting_orphans():
        socket.send_fds(server, [pickle.dumps(request)], streams)
        return int(server.recv(32))


@contextmanager
def adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    assert prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    try:
        yield
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def serve(client):
    """Answer requests until the client has gone. Only the forks return, each with the program to run."""
    while True:
        request, streams, _, _ = socket.recv_fds(client, 2**20, 3)
        if not request:
            os._exit(0)
        if fork_orphan():
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            if os.fork():
                theirs.close()
                subprocess._fork_exec = partial(fork_exec, ours, start_variables(os.environ))
                subprocess._USE_POSIX_SPAWN = False
                program = take_over(streams, *pickle.loads(request))
                with client:
                    client.send(str(os.getpid()).encode())
                return program
            # This is the new process's own server, since a process can adopt only its descendants.
            client.close()
            ours.close()
            client = theirs
        for stream in streams:
            os.close(stream)


def fork_orphan():
    """Fork through a process that ends at once, so that the client adopts the fork. True in the fork."""
    middle = os.fork()
    if middle:
        os.waitpid(middle, 0)
        return False
    middle = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == middle:
        time.sleep(0.001)
    return True


def take_over(streams, flags, program, environment, folder, ignored, session):
    """Give this process the state in which a new interpreter would begin."""
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    if "-u" in flags:
        sys.stdout.reconfigure(line_buffering=True)
    if session:
        os.setsid()
    for number, handler in DEFAULT_HANDLERS.items():
        signal.signal(number, signal.SIG_IGN if number in ignored else handler)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    paths = [os.path.abspath(path) for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path]
    sys.path[:0] = paths if "-P" in flags else [folder, *paths]
    torch, numpy = sys.modules["torch"], sys.modules["numpy"]
    if "OMP_NUM_THREADS" in environment:
        torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    torch.seed()
    numpy.random.seed()
    return program


def run(option, name_or_code, *arguments):
    sys.modules.pop("sitecustomize", None)
    site.execsitecustomize()  # The new path may have one.
    sys.argv[:] = [option, *arguments]
    if option == "-m":
        runpy.run_module(name_or_code, run_name="__main__", alter_sys=True)
    else:
        exec(name_or_code, {"__name__": "__main__"})


if __name__ == "__main__":
    gc.disable()
    for library in LIBRARIES:
        importlib.import_module(library)
    gc.freeze()  # Or each fork would copy the libraries' memory in its first collection.
    gc.enable()
    with warnings.catch_warnings(action="ignore"):  # Of forking beside the libraries' idle threads.
        program = serve(socket.socket(fileno=int(sys.argv[1])))
    run(*program)
