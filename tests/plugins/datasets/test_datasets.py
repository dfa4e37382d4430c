import io
import zipfile
from functools import partial
from urllib.error import URLError

import pytest
import torch
from scipy import ndimage, stats

from kernwerk import KernwerkError
from kernwerk_plugins.datasets import Bike, Digits, Leaves, RotatedMNIST, Synthetic, Table
from kernwerk_plugins.linalg import fit_ridge

PAPER_OLS = {1: [15.49, 23.13, 28.06, 23.79], 2: [29.88, 39.09, 41.71, 38.71]}


def serve(monkeypatch, content):
    """Answer every request with these bytes, or fail it if there are none."""

    def urlopen(request, *_, **__):
        if content is None:
            raise URLError("no network")
        return io.BytesIO(content)

    monkeypatch.setattr("urllib.request.urlopen", urlopen)


@pytest.mark.parametrize("year", [1, 2])
@pytest.mark.parametrize("season", [1, 2, 3, 4])
def test_bike_folds_give_the_papers_least_squares_column(year, season, real_data):
    real_data("bike/hour.csv")
    data = Bike(year, season).load(0)
    weight, *_ = fit_ridge(data.train.inputs, data.train.targets, 0.0)
    variance = (data.target.targets - data.target.inputs @ weight).var().item()
    assert variance == pytest.approx(PAPER_OLS[year][season - 1], abs=0.08)


def test_bike_is_downloaded_once_into_the_cache(real_data, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "bike.zip", "w") as archive:
        archive.write(real_data("bike/hour.csv"), "hour.csv")
    monkeypatch.delenv("KERNWERK_DATA")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path / "downloads")
    content = (tmp_path / "bike.zip").read_bytes()
    serve(monkeypatch, content[:5000])  # A download that is cut off must not spoil the next one.
    with pytest.raises(KernwerkError, match="Could not download"):
        Bike().load(0)
    serve(monkeypatch, content)
    first = Bike().load(0)
    serve(monkeypatch, None)
    assert torch.equal(Bike().load(0).train.inputs, first.train.inputs)
    assert [path.name for path in (tmp_path / "downloads/bike").iterdir()] == ["hour.csv"]


def test_a_failed_download_says_where_the_file_goes(tmp_path, monkeypatch):
    serve(monkeypatch, None)
    with pytest.raises(KernwerkError, match=r"DIR/bike/hour\.csv"):
        Bike(root=str(tmp_path)).load(0)


@pytest.mark.parametrize(
    ("cls", "setting", "value"),
    [
        (Bike, "season", 5),
        (Digits, "max_angle", float("nan")),
        (RotatedMNIST, "max_angle", float("inf")),
        (RotatedMNIST, "n", 60_001),
        (Leaves, "train_per_class", 16),
        (Synthetic, "noise", "gauss"),
        (Synthetic, "test_rows", 0),
        (partial(Table, "t.csv", "y"), "task", "classes"),
        (partial(Table, "t.csv", "y"), "period", "week"),
    ],
)
def test_a_bad_setting_is_named(cls, setting, value):
    with pytest.raises(KernwerkError, match=f"{setting} is .* but must be"):
        cls(**{setting: value})


def test_mnist_loads_from_archives_without_writing_beside_them(real_data):
    raw = real_data("MNIST/raw")
    before = sorted(raw.iterdir())
    data = RotatedMNIST().load(0)
    assert [len(split) for split in (data.train, data.source, data.target)] == [10_000] * 3
    assert data.source.targets[:5].tolist() == [7, 2, 1, 0, 4]
    assert sorted(raw.iterdir()) == before


def test_rotation_matches_scipy():
    data = Digits(max_angle=90).load(0)
    angles = (2 * torch.rand(len(data.source), generator=torch.Generator().manual_seed(0)) - 1) * 90
    for image, found, degrees in zip(
        data.source.inputs[:8, 0], data.target.inputs[:8, 0], angles[:8], strict=True
    ):
        expected = ndimage.rotate(image / 16, degrees.item(), reshape=False, order=1, mode="grid-constant")
        torch.testing.assert_close(found / 16, torch.from_numpy(expected).float(), atol=1e-5, rtol=0)


def test_digits_share_no_image_between_training_and_test():
    data = Digits().load(3)
    images = torch.cat([data.train.inputs, data.source.inputs]).flatten(1)
    assert len(images.unique(dim=0)) == len(images) == 1797


@pytest.mark.parametrize(
    ("noise", "law"),
    [("gaussian", stats.norm()), ("laplace", stats.laplace()), ("exponential", stats.weibull_max(1, loc=1))],
)
def test_the_synthetic_task_has_the_stated_noise_on_both_sides_of_the_shift(noise, law):
    data = Synthetic(noise, n=50_000, features=3, test_rows=2000).load(0)
    weight, *_ = fit_ridge(data.train.inputs, data.train.targets, 0.0)
    for split in (data.source, data.target):
        assert stats.kstest((split.targets - split.inputs @ weight)[:, 0], law.cdf).pvalue > 0.001
    assert data.target.inputs.abs().max() <= 1 < data.source.inputs.abs().max()


def test_a_table_infers_its_task_and_matches_the_test_file_by_name(table):
    table[1][["y", "kind", "b", "a"]].rename(columns={"a": " A "}).to_csv("shuffled.csv", index=False)
    numeric = Table("train.csv", "Y", "shuffled.csv", drop="kind").load(0)
    assert (numeric.shape.columns, numeric.shape.outputs) == (("a", "b"), ("y",))
    assert (len(numeric.train), len(numeric.source)) == (270, 30)
    torch.testing.assert_close(numeric.target.inputs, torch.tensor(table[1][["a", "b"]].to_numpy()))
    classes = Table("train.csv", "kind", features=["a"]).load(0)
    assert (classes.shape.classification, classes.shape.outputs) == (True, ("down", "up"))
    assert torch.equal(classes.train.targets == 1, classes.train.inputs[:, 0] > 0)


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("size,y\n1,2\n", {"target": "sise"}, "Did you mean 'size'"),
        ("a,y\n1,2\nx,3\n", {}, "'x' in data row 2.*data.drop"),
        ("a,y\n1,2\ninf,3\n", {}, "'inf' in data row 2"),
        ("a,y\n1,2\n2,3\n3,4o\n", {}, "'4o' in data row 3"),
        ("a,y\n1,u\n2,u\n", {}, "does not look like classes"),
        ("a,y\n1,\n2,\n", {}, "No row can be used"),
        ("a,y\n1,2\n", {"features": ["a", "y"]}, "a target and a feature"),
        ("y\n1\n2\n", {}, "No column is left"),
    ],
)
def test_bad_tables(text, settings, message, tmp_path):
    (tmp_path / "bad.csv").write_text(text)
    with pytest.raises(KernwerkError, match=f"bad.csv: .*{message}"):
        Table("bad.csv", **{"target": "y", **settings}).load(0)


def test_the_test_files_groups_are_matched_in_any_spelling(tmp_path):
    (tmp_path / "a.csv").write_text("site,x,y\nNew York,1,5\nUlm,7,2\n7,4,9\n")
    (tmp_path / "b.csv").write_text("site,x,y\nNEW  YORK,2,1\n7.0,9,4\nBonn,3,8\nbonn,5,2\n,1,7\n,8,3\n")
    rows = Table("a.csv", "y", "b.csv", group="site").rows()
    known, new = rows.test_groups[:2], rows.test_groups[2:]
    assert [rows.group_labels[place] for place in known] == ["New York", "7"]
    assert (new.min().item() >= 3, new.unique(return_inverse=True)[1].tolist()) == (True, [0, 0, 1, 2])
