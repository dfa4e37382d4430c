"""The command line: an optional task, then Hydra's overrides and flags. It runs a job or a sweep."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from kernwerk._cli.arguments import Arguments, find_primary, parse_arguments
from kernwerk._cli.showing import run_completion, show
from kernwerk._config.composition import compose_command
from kernwerk._config.errors import short_config_errors
from kernwerk._config.overrides import first_job_overrides, skipped_by
from kernwerk._errors import KernwerkError
from kernwerk._runs import GC_THRESHOLD, terminal
from kernwerk._runs.stopping import INTERRUPTED, unwinding_on_sigterm


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    # Arrow's own allocator reserves a gigabyte at its first use, which `ulimit -v` counts as taken.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    gc.set_threshold(GC_THRESHOLD)
    terminal.escape_unprintable()
    with terminal.short_warnings(), unwinding_on_sigterm():
        try:
            _dispatch(parse_arguments(argv))
        except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except (KernwerkError, OSError) as error:
            if os.environ.get("HYDRA_FULL_ERROR") == "1":
                raise
            print(f"error: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            return INTERRUPTED
    if argv is None:  # The process ends with the command.
        atexit.register(_skip_final_collections)
    return 0


def _skip_final_collections() -> None:
    """Spare Python's exit the garbage collections that free the objects of torch and Lightning one by one.

    They may also close a file that a plugin is still writing, so they stay if there is one. Only Linux tells.
    """
    if sys.platform == "linux" and "torch" in sys.modules:
        import psutil

        written = [file for file in psutil.Process().open_files() if file.mode != "r" and file.fd > 2]
        if not written:
            gc.freeze()


def _dispatch(arguments: Arguments) -> None:
    """What loads torch is imported late, so that the help and the errors of a config come at once."""
    if arguments.version:
        print(f"kernwerk {version('kernwerk')}")
    elif arguments.shell_completion:
        run_completion(arguments.words)
    elif arguments.task == "plugins":
        from kernwerk._cli.plugins import run_plugins_command

        run_plugins_command(["help"] if arguments.help else arguments.words)
    else:
        task, primary = find_primary(arguments)
        composed, overrides = compose_command(primary, arguments.words, arguments.multirun)
        with short_config_errors(primary, overrides):
            if arguments.is_info_only:
                first = first_job_overrides(overrides)
                own = [text for text in first if text not in skipped_by(composed, first)]
                show(task, primary, composed, own, arguments)
            else:
                from kernwerk._cli.running import run_task

                run_task(task, primary, composed, overrides, arguments.multirun)
