"""The command line: an optional task, then Hydra's overrides and flags."""

import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from kernwerk._cli.arguments import Arguments, find_primary, parse_arguments
from kernwerk._cli.completion import run_completion
from kernwerk._cli.plugins.command import run_plugins_command
from kernwerk._cli.running import run_task
from kernwerk._cli.showing import show
from kernwerk._config.errors import short_config_errors
from kernwerk._config.overrides import first_job_overrides
from kernwerk._config.rewriting import compose_command
from kernwerk._errors import KernwerkError
from kernwerk._runs import terminal
from kernwerk._runs.signals import INTERRUPTED, unwinding_on_sigterm


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    # Arrow's own allocator reserves a gigabyte at its first use, which `ulimit -v` counts as taken.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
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
    return 0


def _dispatch(arguments: Arguments) -> None:
    if arguments.version:
        print(f"kernwerk {version('kernwerk')}")
    elif arguments.shell_completion:
        run_completion(arguments.words)
    elif arguments.task == "plugins":
        run_plugins_command(["help"] if arguments.help else arguments.words)
    else:
        task, primary = find_primary(arguments)
        composed, overrides = compose_command(primary, arguments.words, arguments.multirun)
        with short_config_errors(primary, overrides):
            if arguments.is_info_only:
                show(task, primary, composed, first_job_overrides(overrides), arguments)
            else:
                run_task(task, primary, composed, overrides, arguments.multirun)
