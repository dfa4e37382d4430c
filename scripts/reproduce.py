"""Reproduces the results of the two sources, and writes them into scripts/reproductions/*.md.

.venv/bin/python scripts/reproduce.py [RESULT ...] [--quick] [--out DIR]

Finished work is kept in DIR, so a command that was cut short goes on where it stopped.
"""

import argparse
from importlib import import_module
from pathlib import Path

from kernwerk import KernwerkError
from pages import SCRIPTS, Page

RESULTS = ["synthetic", "bike", "mnist", "stocks", "caltech", "drosophila"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", nargs="*", metavar="RESULT", help=f"any of {', '.join(RESULTS)}")
    parser.add_argument("--quick", action="store_true", help="a small version, and no file is changed")
    parser.add_argument("--out", type=Path, default=Path("runs/reproduction"), metavar="DIR")
    options = parser.parse_args()
    if unknown := set(options.results) - set(RESULTS):
        parser.error(f"there is no result {unknown.pop()!r}; choose from {', '.join(RESULTS)}")
    page = Page() if options.quick else Page(*SCRIPTS.glob("reproductions/*.md"))
    for name in options.results or RESULTS:
        folder = options.out / (f"{name}-quick" if options.quick else name)
        try:
            import_module(f"reproductions.{name}").run(page, folder, options.quick)
        except KernwerkError as error:
            raise SystemExit(f"error: {error}") from error


if __name__ == "__main__":
    main()
