from kernwerk._errors import check_choice
from kernwerk._help import plugin_table
from kernwerk._runs import terminal


def run(words: list[str]) -> None:
    """`words` follow `kernwerk plugins`."""
    check_choice("plugins command", " ".join(words) or "list", ["list"])
    terminal.show(plugin_table())
