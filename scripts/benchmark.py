"""Runs Kernwerk beside its peers and controls, and writes the tables of results.

Each table goes where its markers are, in docs/results.md or scripts/benchmarks/*.md. Public data is read
from the folder that KERNWERK_DATA names.

On a quiet machine:  scripts/setup benchmark && .venv/bin/python scripts/benchmark.py [SECTION ...] [--quick]
"""

import argparse
from importlib import import_module

from kernwerk import KernwerkError
from pages import DOCS, SCRIPTS, Page

FILES = [DOCS / "results.md", *sorted(SCRIPTS.glob("benchmarks/*.md"))]
SECTIONS = [
    "machine",
    "survey",
    "hsic",
    "linear_time",
    "independence",
    "independence_level",
    "conditional_time",
    "conditional_independence",
    "matrix_kernel",
    "matrix_kernel_growth",
    "million_rows",
    "granger",
    "training",
    "fine_tuning",
    "growth",
    "accuracy.hsic",
    "accuracy.shifts",
    "accuracy.domains",
    "accuracy.dependent_rows",
    "accuracy.feature_losses",
    "accuracy.equalised_odds",
    "accuracy.multi_output",
    "accuracy.mixed",
    "accuracy.matrix_kernel",
    "accuracy.transforms",
    "accuracy.distributions",
    "accuracy.vector_fields",
    "accuracy.granger",
    "accuracy.hard_series",
    "accuracy.leaks",
    "accuracy.known_graphs",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}")
    parser.add_argument("--quick", action="store_true", help="small sizes, and no file is changed")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}; choose from {', '.join(SECTIONS)}")
    page = Page() if options.quick else Page(*FILES)
    for section in options.sections or SECTIONS:
        try:
            import_module(f"benchmarks.{section}").run(page, options.quick)
        except ModuleNotFoundError as error:
            raise SystemExit(f"{section} needs {error.name}. Run scripts/setup benchmark.") from error
        except KernwerkError as error:
            raise SystemExit(f"{section}: {error}") from error


if __name__ == "__main__":
    main()
