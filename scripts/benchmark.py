"""Runs Kernwerk beside its peers, checks that the answers agree, and writes docs/performance.md.

On a quiet machine:  scripts/setup benchmark && .venv/bin/python scripts/benchmark.py [SECTION ...] [--quick]
"""

import argparse
from importlib import import_module

from pages import DOCS, Page

SECTIONS = [
    "machine",
    "hsic",
    "linear_time",
    "independence",
    "matrix_kernel",
    "granger",
    "training",
    "fine_tuning",
    "growth",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}")
    parser.add_argument("--quick", action="store_true", help="small sizes, and the manual is left alone")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}; choose from {', '.join(SECTIONS)}")
    page = Page(None if options.quick else DOCS / "performance.md")
    for section in options.sections or SECTIONS:
        try:
            import_module(f"benchmarks.{section}").run(page, options.quick)
        except ModuleNotFoundError as error:
            raise SystemExit(f"{section} needs {error.name}. Run scripts/setup benchmark.") from error


if __name__ == "__main__":
    main()
