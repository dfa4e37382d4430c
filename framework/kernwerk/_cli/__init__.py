"""The command line: an optional task, then Hydra's overrides and flags."""

import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from kernwerk._cli import completion, running, showing
from kernwerk._cli.arguments import Arguments, parse_arguments, task_and_primary
from kernwerk._cli.plugins import command as plugins
from kernwerk._config.errors import short_config_errors
from kernwerk._config.overrides import first_job_overrides
from kernwerk._config.rewriting import rewrite_overrides
from kernwerk._errors import KernwerkError
from kernwerk._runs import terminal
from kernwerk._runs.signals import INTERRUPTED, unwinding_on_sigterm


def main(argv: Sequence[str] | None = None) -> int:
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
        completion.run(arguments.words)
    elif arguments.task == "plugins":
        plugins.run(["help"] if arguments.help else arguments.words)
    else:
        task, primary = task_and_primary(arguments)
        overrides = rewrite_overrides(primary, arguments.words, arguments.multirun)
        with short_config_errors(primary, overrides):
            if arguments.is_info_only:
                showing.show(task, primary, first_job_overrides(overrides), arguments)
            else:
                running.run(task, primary, overrides, arguments.multirun)
