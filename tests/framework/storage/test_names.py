"""Names that mean something in YAML, to Hydra or in XML."""

from itertools import product
from pathlib import Path
from xml.etree import ElementTree

import pytest
from omegaconf import OmegaConf

from kernwerk._storage.stored_config import escaped, read_config
from kernwerk.report import Bars, HeatMap, Intervals, Lines, to_svg


def test_any_text_in_a_stored_config_is_read_back_as_it_was():
    config = {"names": ["".join(parts) for parts in product(["", "\\", "${", "$", "a}", "\x0b"], repeat=3)]}
    Path("config.yaml").write_text(OmegaConf.to_yaml(escaped(config)))
    assert OmegaConf.to_container(OmegaConf.load("config.yaml"), resolve=True) == config
    assert read_config(Path()) == config


@pytest.mark.slow
def test_a_run_on_a_column_named_like_an_interpolation_reruns_and_resumes(kernwerk, table):
    table[0].rename(columns={"y": "${seed}", "kind": "a${"}).to_csv("t.csv", index=False)
    data = [r"data.target='\${seed}'", r"data.drop='a\${'"]
    first = kernwerk("data=table data.path=t.csv model=linear solver=least_squares", data, out="a").metrics
    assert kernwerk(f"-cp {Path('a').resolve()}").metrics == first
    assert kernwerk(f"-cp {Path('a').resolve()} resume=true", out="a").metrics == first


ODD = "a\x0b\udc80"


@pytest.mark.parametrize(
    "block",
    [
        Lines(ODD, ODD, ODD, {ODD: ([0], [1]), "b": ([0], [2])}),
        Bars(ODD, ODD, {ODD: 1}),
        Intervals(ODD, ODD, {ODD: (1, 0, 2)}),
        HeatMap(ODD, [ODD], [ODD], [[1]], ODD, ODD),
    ],
)
def test_a_plot_is_well_formed_whatever_its_labels(block):
    assert r"a\x0b\udc80" in {element.text for element in ElementTree.fromstring(to_svg(block)).iter()}
