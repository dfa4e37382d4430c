"""The exit code that an exception stands for."""

import signal

from pytorch_lightning.utilities.exceptions import SIGTERMException


def exit_code(error: BaseException) -> int:
    # A Trainer turns Ctrl-C into sys.exit(1), and SIGTERM into an exit with code 0.
    cause = error.__context__ if isinstance(error, SystemExit) else error
    if isinstance(cause, KeyboardInterrupt):
        return 128 + signal.SIGINT
    if isinstance(error, SIGTERMException):
        return 128 + signal.SIGTERM
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return error.code or 0
    return 1
