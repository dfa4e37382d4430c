"""What `kernwerk --help` and `kernwerk plugins` print."""

from kernwerk._registry.discovery import components, installed
from kernwerk._registry.hooks import KINDS
from kernwerk._registry.yaml_files import YamlFile
from kernwerk.report import Table

_HELP = """\
Kernwerk: kernel methods on PyTorch.

usage: kernwerk [TASK] [KEY=VALUE ...] [OPTION ...]

Tasks (with none, it trains)
{tasks}

Choices
{choices}

Examples
  kernwerk train loss=cross_entropy model=cnn
  kernwerk train data=table data.path=FILE.csv data.target=COLUMN model=linear loss=hsic
  kernwerk train kernel@loss.input_kernel=polynomial trainer.max_epochs=3
  kernwerk train model._target_=my.Net callbacks=[lr_monitor,checkpoint] logger=csv
  kernwerk train -m loss=hsic,mse seed=0,1,2 out=runs/sweep

Options
  -m, --multirun           run every combination of comma-separated values
  -c, --cfg job|hydra|all  print the config and do nothing else; with -p KEY, only that part
  -cp, --config-path DIR   start from DIR/config.yaml, such as a run's
  -cn, --config-name NAME  start from NAME.yaml
  -cd, --config-dir DIR    look for YAML files, such as experiment/NAME.yaml, in DIR too
  -i, --info [PART]        print Hydra's search path, defaults and plugins
  -sc install=SHELL        print the script for tab completion in bash, zsh or fish
  --hydra-help             print Hydra's own flags and config groups
  --version

The settings of `{task}`, each of which can be overridden:
"""


def help_text(task: str) -> str:
    tasks = {name: entry.description for name, entry in components("task").items()}
    tasks["plugins"] = "List the components, start a plugin, or check one."
    choices = {kind: list(components(kind)) for kind in KINDS if kind != "task"}
    for group in ("experiment", "callbacks", "logger"):
        choices[group] = list(group_options(group))
    return _HELP.format(
        task=task,
        tasks="\n".join(f"  {name:<11} {description}" for name, description in tasks.items()),
        choices="\n".join(f"  {group:<11} {', '.join(names)}" for group, names in choices.items()),
    )


def plugin_table() -> Table:
    rows = [[kind, e.name, e.package, e.description] for kind in KINDS for e in components(kind).values()]
    rows += [
        ["experiment", name, f.package, f.description] for name, f in group_options("experiment").items()
    ]
    return Table("Installed components", ["kind", "name", "package", "description"], rows)


def group_options(group: str) -> dict[str, YamlFile]:
    """The YAML files of a config group, by the name that chooses them."""
    files = sorted(installed().files.items())
    return {name.removeprefix(f"{group}/"): file for name, file in files if name.startswith(f"{group}/")}
