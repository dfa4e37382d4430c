"""Every task from the command line, at a usual size and at ten times the rows."""

from collections.abc import Callable
from contextlib import chdir, redirect_stderr, redirect_stdout
from io import StringIO
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.timing import cost_of
from kernwerk._cli import main
from pages import Page, table

_COLUMNS = 20
_TABLE = "data=table data.target=y data.drop=site"
# The usual number of rows, and the command. predict uses the model that train has left.
TASKS = {
    "train": (100_000, f"train {_TABLE} model.width=64 overwrite=true out=model"),
    "predict": (100_000, "predict run=model"),
    "train, matrix kernel": (3000, f"train {_TABLE} model=matrix_kernel solver=block_descent"),
    "compare": (
        3000,
        "compare data.target=y data.group=site model=linear seeds=1 losses=[hsic] trainer.devices=1",
    ),
    "granger": (500, "granger data.drop=[site,y]"),
}


def write_table(path: str, rows: int) -> float:
    """Returns the megabytes that its numbers take in float64."""
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, _COLUMNS))
    x[1:, 1] += np.sin(x[:-1, 0])
    frame = pd.DataFrame(x.round(4)).add_prefix("x")
    frame["y"] = (np.sin(x[:, 0]) + x[:, 1] + random.exponential(size=rows)).round(4)
    frame.assign(site=np.array(list("abc"))[np.arange(rows) * 3 // rows]).to_csv(path, index=False)
    return 8 * frame.size / 1e6


def command(folder: str, words: str, path: str) -> Callable[[], None]:
    import matplotlib.figure  # noqa: F401
    import pytorch_lightning  # noqa: F401
    import sklearn.ensemble  # noqa: F401

    def work() -> None:
        with chdir(folder), redirect_stdout(StringIO()), redirect_stderr(StringIO()) as errors:
            if main([*words.split(), f"data.path={path}"]):
                raise RuntimeError(errors.getvalue())

    return work


def run(page: Page, quick: bool) -> None:
    rows, sizes = [], dict[int, float]()
    with TemporaryDirectory() as folder:
        for name, (usual, words) in list(TASKS.items())[: 1 if quick else None]:
            costs, counts = [], [usual // 1000, usual // 100] if quick else [usual, 10 * usual]
            for count in counts:
                sizes[count] = sizes.get(count) or write_table(f"{folder}/{count}.csv", count)
                costs.append(cost_of(command, folder, words, f"{count}.csv"))
            small, large = costs
            rows.append(
                [
                    name,
                    counts[0],
                    small.seconds,
                    large.seconds,
                    small.megabytes,
                    large.megabytes,
                    sizes[counts[1]],
                ]
            )
    columns = ["Task", "Rows", "Seconds", "at 10×", "MB", "at 10×", "The table's MB at 10×"]
    page.put("growth", table(columns, rows))
