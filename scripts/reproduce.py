"""Reproduces the results of the two sources, and writes them into docs/.

.venv/bin/python scripts/reproduce.py [RESULT ...] [--quick] [--out DIR]

Finished work is kept in DIR, so a command that was cut short goes on where it stopped.
"""

import argparse
from importlib import import_module
from pathlib import Path

from kernwerk import KernwerkError
from pages import DOCS, Page

# Each result, and its page.
RESULTS = {
    **dict.fromkeys(["synthetic", "bike", "mnist"], "reproduction-hsic.md"),
    **dict.fromkeys(["stocks", "caltech", "drosophila"], "reproduction-matrix-kernels.md"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", nargs="*", metavar="RESULT", help=f"any of {', '.join(RESULTS)}")
    parser.add_argument("--quick", action="store_true", help="a small version, and the manual is left alone")
    parser.add_argument("--out", type=Path, default=Path("runs/reproduction"), metavar="DIR")
    options = parser.parse_args()
    if unknown := set(options.results) - set(RESULTS):
        parser.error(f"there is no result {unknown.pop()!r}; choose from {', '.join(RESULTS)}")
    for name in options.results or RESULTS:
        page = Page(None if options.quick else DOCS / RESULTS[name])
        folder = options.out / (f"{name}-quick" if options.quick else name)
        try:
            import_module(f"reproductions.{name}").run(page, folder, options.quick)
        except KernwerkError as error:
            raise SystemExit(f"error: {error}") from error


if __name__ == "__main__":
    main()
