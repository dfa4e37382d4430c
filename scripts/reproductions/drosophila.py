"""The slides' Granger graph of gene groups over the life cycle of Drosophila, non-linear beside linear."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from kernwerk import write_csv
from kernwerk.report import Graph
from pages import Page, table
from reproductions.kept import folder_for
from reproductions.public_data import data_file
from reproductions.sweeps import sweep

# Each model's `kernels` and `output_kernel`. The default kernels are linear and RBF.
MODELS = {
    "linear": ("[linear]", "identity"),
    "linear, output kernel": ("[linear]", "learn"),
    "non-linear": ("null", "identity"),
    "non-linear, output kernel": ("null", "learn"),
}
_LINEAR, _FULL = "linear", "non-linear, output kernel"
_CENTRAL, _QUICK_GROUPS, _QUICK_STRIDE = 3, 3, 9


class Found(NamedTuple):
    nodes: pd.DataFrame
    edges: pd.DataFrame

    @property
    def centrality(self) -> pd.Series:
        """Each group's summed score as a cause, the largest first."""
        return self.edges.groupby("cause")["score"].sum().sort_values(ascending=False)


def run(page: Page, folder: Path, quick: bool) -> None:
    series = data_file("drosophila/expression.csv")
    groups = data_file("drosophila/groups35.csv")
    folder = folder_for(folder, series, groups)
    if quick:
        series, groups = _few_genes(series, groups, folder)
    data = [f"data.path={series}", "data.transpose=true", f"data.groups={groups}"]
    data += ["lags=1", "form=additive"] if quick else []
    found = {name: _analyse(folder, data, *MODELS[name]) for name in ((_LINEAR, _FULL) if quick else MODELS)}
    page.put("drosophila-errors", _errors(found))
    page.put("drosophila-central", _central(found))
    figures = [_graph(page, "linear", found[_LINEAR]), _graph(page, "non-linear", found[_FULL])]
    page.put("drosophila-graphs", table(["Linear", "Non-linear, output kernel"], [figures]))


def _few_genes(series: Path, groups: Path, folder: Path) -> tuple[Path, Path]:
    expression, members = pd.read_csv(series), pd.read_csv(groups)
    smallest = members["go_name"].value_counts().index[-_QUICK_GROUPS:]
    members = members[members["go_name"].isin(smallest)]
    members = members[members.groupby("go_name").cumcount() % _QUICK_STRIDE == 0]
    folder.mkdir(parents=True, exist_ok=True)
    write_csv(expression[expression.iloc[:, 0].isin(members["gene"])], folder / "series.csv")
    write_csv(members, folder / "groups.csv")
    return folder / "series.csv", folder / "groups.csv"


def _analyse(folder: Path, data: list[str], kernels: str, output_kernel: str) -> Found:
    folder = folder / f"{kernels.strip('[]')}-{output_kernel}"
    jobs = sweep(folder, *data, f"kernels={kernels}", f"output_kernel={output_kernel}", task="granger")
    job = folder / str(jobs["job"].iloc[-1])
    return Found(pd.read_csv(job / "nodes.csv", index_col="node"), pd.read_csv(job / "edges.csv"))


def _errors(found: Mapping[str, Found]) -> str:
    rows = []
    for name, (nodes, edges) in found.items():
        difference = nodes["error"] - found[_LINEAR].nodes["error"]
        rows.append(
            [
                name,
                f"{nodes['error'].mean():.3f}",
                None if name == _LINEAR else f"{difference.mean():+.3f} ± {difference.sem():.3f}",
                f"{nodes['own_past_error'].mean():.3f}",
                f"{edges['score'].max():.2f}",
            ]
        )
    return table(["Model", "Held-out error", "Less linear", "From the own past alone", "Highest score"], rows)


def _central(found: Mapping[str, Found]) -> str:
    linear = found[_LINEAR]
    rows = [
        [
            name,
            "; ".join(
                f"{group} ({linear.centrality.index.get_loc(group) + 1})"
                for group in each.centrality.index[:_CENTRAL]
            ),
            None if name == _LINEAR else f"{each.centrality.corr(linear.centrality, 'spearman'):.2f}",
            f"{each.centrality.corr(each.nodes['channels'], 'spearman'):.2f}",
        ]
        for name, each in found.items()
    ]
    columns = [
        "Model",
        "Most central (place in the linear model)",
        "Agreement with linear",
        "With group size",
    ]
    return table(columns, rows)


def _graph(page: Page, name: str, found: Found) -> str:
    best = found.edges.drop_duplicates("effect")[["cause", "effect", "score"]]
    graph = Graph(
        f"Each group's best-ranked cause, {name}", list(found.nodes.index), best.to_numpy().tolist()
    )
    return page.figure(f"drosophila-{name}", graph)
