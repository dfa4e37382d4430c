"""The command `kernwerk plugins`."""

from kernwerk._cli.help import plugin_table
from kernwerk._cli.plugins.checking import check_installed
from kernwerk._cli.plugins.scaffold import write_package
from kernwerk._errors import KernwerkError, check_choice
from kernwerk._runs import terminal

_PLUGINS_HELP = """\
usage: kernwerk plugins [list | new NAME | check [NAME ...]]

  list              every component and experiment, with its package (the default)
  new NAME          write an installable plugin with a test into the folder NAME
  check [NAME ...]  run the contracts on these packages or components, or on all
"""


def run_plugins_command(words: list[str]) -> None:
    """`words` follow `kernwerk plugins`."""
    command, *names = words or ["list"]
    check_choice("plugins command", command, ["list", "new", "check", "help"])
    if command == "help":
        print(_PLUGINS_HELP, end="")
    elif command == "check":
        check_installed(names)
    elif command == "new":
        if len(names) != 1:
            raise KernwerkError("Give one name, as in: kernwerk plugins new my-kernel")
        print(write_package(names[0]), end="")
    elif names:
        raise KernwerkError("`kernwerk plugins list` takes no names. Leave them out.")
    else:
        terminal.show(plugin_table())
