from pathlib import Path
from xml.etree import ElementTree

import networkx as nx
import numpy as np
import pandas as pd
import pytest

from kernwerk_plugins.granger import granger
from reference.series import CHAIN, chain, noisy_mediator, pair, selected, slow

TRIALS = "granger data.path=f.csv data.time=t data.trial=trial lags=1"


@pytest.fixture
def frame():
    frame = pd.DataFrame(chain(0).reshape(-1, 4)).add_prefix("x")
    frame = frame.assign(t=frame.index % 50, trial=frame.index // 50)
    frame.to_csv("f.csv", index=False)
    return frame


def test_the_files_all_tell_the_same_graph(kernwerk, frame):
    finished = kernwerk(TRIALS)
    assert (finished.metrics["graph/selected"], finished.metrics["choices/lags"]) == (2, 1)
    edges = pd.read_csv(finished.folder / "edges.csv", keep_default_na=False)
    pd.testing.assert_frame_equal(edges, granger(frame, 1, "t", "trial").edges, rtol=1e-4)
    graph = nx.read_graphml(finished.folder / "graph.graphml")
    assert set(graph.edges) == selected(edges) == CHAIN
    assert "2 of 12 edges are selected" in finished.out
    page = (finished.folder / "report.html").read_text()
    for text in ("does not prove", "Scores of the linear model", "over its own past", ">cause</text>"):
        assert text in page
    for text in ("Shape of x1 → x2", "selected edges framed", "not monotone", "lag in steps"):
        assert text in page
    assert ">nan<" not in page
    assert (graph.edges["x0", "x1"]["lag"], graph.edges["x0", "x1"]["sign"]) == (1, 1)
    assert len(pd.read_csv(finished.folder / "same_step.csv")) == 6
    assert selected(pd.read_csv(finished.folder / "shapes.csv").assign(selected=True)) == CHAIN


def test_a_saved_result_has_the_report_with_what_explains_the_other_edges():
    x = noisy_mediator(0)
    granger(pd.DataFrame(x, columns=["a", "<m>", "b", "c"]), kernels="linear").save("saved")
    page = Path("saved/report.html").read_text(encoding="utf-8")
    for text in ("2 of 12 edges are selected", "95% interval", "the path a → &lt;m&gt; → b", "<svg"):
        assert text in page


def test_each_setting_for_real_series_has_an_override(kernwerk):
    frame = pair().assign(d=slow(1)[:, 0], z=slow(2)[:, 0], note="x", y=1990 + np.arange(300) // 12)
    frame.assign(m=frame.index % 12 + 1, a=np.exp(frame["a"].cumsum() / 50))[::-1].to_csv(
        "f.csv", index=False
    )
    finished = kernwerk(
        "granger data.path=f.csv data.time=[y,m] data.features=[a,b,c] data.covariates=z lags=1 device=cpu "
        "transform={a:[log,diff]} seasons=12 trends=false remove_outliers=false causes=[a,c] "
        "forbidden=[[c,a]] min_gain=0.01 stability=2"
    )
    edges = pd.read_csv(finished.folder / "edges.csv")
    assert (selected(edges), len(edges), (edges["score"] > 0).sum()) == ({("a", "b")}, 6, 3)
    assert edges["stability"][0] == 1
    assert "a season of 12 steps" in " ".join(finished.out.split())


@pytest.mark.parametrize(("word", "is_on"), [("yes", True), ("off", False)])
def test_seasons_takes_the_words_that_other_switches_take(word, is_on, kernwerk):
    (pair(120) + 2 * np.sin(np.arange(120) * np.pi / 6)[:, None]).to_csv("f.csv", index=False)
    finished = kernwerk(f"granger data.path=f.csv lags=1 kernels=[linear] seasons={word}")
    assert finished.code == 0, finished.err
    assert ("a season of 12 steps" in " ".join(finished.out.split())) == is_on


def test_names_stay_text(kernwerk, frame):
    names = {"x0": "=1+1", "x1": "<b>&$x^$", "x2": "CO(GT), é"}
    frame.rename(columns=names).to_csv("f.csv", index=False)
    folder = kernwerk(TRIALS).folder
    assert ("'=1+1", "<b>&$x^$") in selected(pd.read_csv(folder / "edges.csv"))
    assert {*names.values(), "x3"} == {*nx.read_graphml(folder / "graph.graphml")}
    assert {*names.values()} <= {element.text for element in ElementTree.parse(folder / "graph.svg").iter()}
    assert "<b>" not in (folder / "report.html").read_text()


def test_characters_that_xml_forbids_are_spelt_out(frame):
    names = {"x0": "a\x0bb", "x1": r"a\x0bb", "x2": "line\nbreak", "x3": "\x00\x1b\uffff"}
    granger(frame.rename(columns=names)[[*names.values()]][:100], lags=1).save("g")
    expected = {r"a\x0bb_", r"a\x0bb", "line\nbreak", r"\x00\x1b\uffff"}
    assert {*nx.read_graphml("g/graph.graphml")} == expected
    assert r"\x00\x1b\uffff" in {element.text for element in ElementTree.parse("g/graph.svg").iter()}


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("g.csv", "series,id,group\nx0,1,NO\nx3,1,NO\nx1,2,B\nx2,3,C\n"),
        ("g.csv", "group,series\nNO,x0\nNO,x3\nB,x1\nC,x2\n"),
        ("g.yaml", "NO: [x0, x3]\nB: x1\nC: [x2]\n"),
    ],
)
def test_group_files(file, text, kernwerk, frame, tmp_path):
    (tmp_path / file).write_text(text)
    edges = pd.read_csv(kernwerk(TRIALS, f"data.groups={file}").folder / "edges.csv")
    assert selected(edges) == {("NO", "B"), ("B", "C")}


def test_a_file_with_a_row_for_each_series(kernwerk):
    pd.DataFrame(chain(0, 1, 400)[0]).add_prefix("x").T.to_csv("f.csv", index_label="gene")
    folder = kernwerk(
        "granger data.path=f.csv data.transpose=true data.drop=x3 kernels=[linear,laplacian]"
    ).folder
    assert selected(pd.read_csv(folder / "edges.csv")) == CHAIN


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("granger", "needs data.path"),
        (f"{TRIALS} lag=2", "Did you mean 'lags'"),
        (f"{TRIALS} data.trail=x", "Did you mean 'data.trial'"),
        (f"{TRIALS} fdr=2", "fdr is 2, but must be less than 1"),
        (f"{TRIALS} seasons=1", "periods of 2 steps or more"),
        (f"{TRIALS} kernels=[rfb]", "Did you mean 'rbf'"),
        (f"{TRIALS} data.groups=absent.yaml", "absent.yaml"),
    ],
)
def test_mistakes(command, message, kernwerk, frame):
    finished = kernwerk(command)
    assert message in finished.error
    assert not finished.folder.exists()


@pytest.mark.parametrize("time", ["1e3", "[s]"])
def test_the_reader_s_overrides_reach_the_file_and_a_time_column_keeps_its_name(time, kernwerk):
    frame = pair().rename(columns={"a": "CO(GT)"}).assign(**{time: range(300)})[::-1]
    frame.to_csv("my series.txt", sep=":", decimal=",", index=False)
    words = [
        "granger",
        "data.path=my series.txt",
        f"data.time={time}",
        "data.sep=:",
        "lags=1",
        "kernels=[linear]",
    ]
    finished = kernwerk(words)
    assert finished.code == 0, finished.err
    assert selected(pd.read_csv(finished.folder / "edges.csv")) == {("CO(GT)", "b")}
