"""`kernwerk export`: the written file, run by torch or by onnxruntime, against `predict` on real rows."""

import json
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

from kernwerk import Data, Kernel, Predictor, Shape, Split, fit
from kernwerk_plugins.datasets import ImageFolder, Table
from reference.texts import WORDS, Texts, pad, texts

pytestmark = pytest.mark.skipif(torch.__version__ < "2.10", reason="this torch cannot export a kernel")

BRIEF = {"max_steps": 4}
BOTH = pytest.mark.parametrize("form", ["pt2", "onnx"])
X = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def export(kernwerk):
    def run(predictor, form):
        predictor.save("trained", overwrite=True)
        return kernwerk(f"export run=trained format={form} trust=true")

    return run


def opened(finished):
    """The file as a function of named tensors, and its signature."""
    assert finished.code == 0, finished.err
    signature = json.loads((finished.folder / "signature.json").read_text())
    (file,) = finished.folder.glob("model.*")
    assert __file__.encode() not in file.read_bytes()
    if file.suffix == ".onnx":
        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        assert [each.shape for each in session.get_inputs()] == [
            each["shape"] for each in signature["inputs"]
        ]
        assert session.get_outputs()[0].shape == signature["output"]["shape"]
        wanted = [signature["output"]["name"]]
        return lambda **named: session.run(wanted, {k: v.numpy() for k, v in named.items()})[0], signature
    module = torch.export.load(file).module()
    return lambda **named: (
        module(**named) if len(named) > 1 else module(*named.values())
    ).detach(), signature


def assert_alike(function, inputs, expected):
    for rows in (1, 2, len(inputs)):
        np.testing.assert_allclose(function(inputs=inputs[:rows]), expected[:rows], rtol=0, atol=1e-4)


def test_the_default_matrix_kernel_runs_in_onnxruntime(export, table):
    table[0].assign(y=np.abs(table[0]["a"]) + np.sin(3 * table[0]["b"]))[:100].to_csv(
        "train.csv", index=False
    )
    predictor = fit(Table("train.csv", "y"), "matrix_kernel", "mse", "block_descent", intervals=False)
    function, signature = opened(finished := export(predictor, "onnx"))
    assert_alike(function, predictor.encoding.apply(table[1]), predictor.scores(table[1]))
    (inputs,) = signature["inputs"]
    assert (inputs["dtype"], inputs["column_names"]) == ("float64", ["a", "b", "kind=down", "kind=up"])
    assert signature["output"]["column_names"] == ["y"]
    assert "a, b, kind=down, kind=up" in finished.out
    assert "holds training rows" in finished.out


def test_an_adapted_stack_runs_in_onnxruntime(export, table):
    data = Table("train.csv", "y").load(0)
    members = [
        fit(data, "linear", "mse", "least_squares", intervals=False),
        fit(data, "trees", "mse", {"_name_": "boosting", "trees": 5, "leaves": 4}, intervals=False),
    ]
    stack = Predictor.stack(members, [0.3, 0.7]).adapt(table[1][:30])
    function, _ = opened(finished := export(stack, "onnx"))
    assert_alike(function, stack.encoding.apply(table[1]), stack.scores(table[1]))
    assert "holds training rows" not in finished.out


def test_known_subjects_are_recognised_in_onnxruntime(export):
    random, subject = np.random.default_rng(0), np.arange(400) // 10
    # Powers of two, zero and negative numbers are the edges of the hash, which reads a float's bits.
    age = np.r_[0, 1, -2, 64, 2.0**-130, 9 * random.normal(size=35)][subject]
    frame = pd.DataFrame({"id": subject, "age": age, "height": random.normal(size=40)[subject]})
    frame["x"] = random.normal(size=400)
    frame.assign(y=frame["x"] + 3 * random.normal(size=40)[subject]).to_csv("train.csv", index=False)
    predictor = fit(Table("train.csv", "y", group="id"), "trees", "mse", {"_name_": "boosting", "trees": 20})
    known = predictor.encoding.apply(frame)
    inputs = torch.cat([known, known + 0.25])
    assert np.abs(predictor.scores(inputs) - predictor.known.scores(inputs)).max() > 0.1
    function, _ = opened(finished := export(predictor, "onnx"))
    assert_alike(function, inputs, predictor.scores(inputs))
    assert "does not get the column 'id'" in finished.out


class Plain(Kernel):
    """With what a first kernel has: the default cdist, and len."""

    def forward(self, x, z):
        return x.new_ones(len(x), len(z)) + (-torch.cdist(x, z)).exp()


@BOTH
def test_a_plugins_plain_kernel_is_exported(export, form):
    model = {
        "_name_": "matrix_kernel",
        "kernels": [{"_target_": f"{__name__}.Plain"}, "delta"],
        "by": "input",
    }
    data = Data(Shape((3,), ("y",)), Split(X.double().round(decimals=1), X[:, :1].sin()))
    predictor = fit(data, model, "mse", {"_name_": "block_descent", "lam": 0.01}, intervals=False)
    inputs = torch.cat([data.train.inputs, X + 1])
    assert_alike(opened(export(predictor, form))[0], inputs, predictor.scores(inputs))


@BOTH
def test_tokens_have_names_and_any_length(export, form):
    model, labels = (
        {"_target_": "reference.texts.Net", "outputs": 3},
        {"target": "tags", "task": "multilabel"},
    )
    predictor = fit(Texts(), model, "binary_cross_entropy", trainer=BRIEF, batch=labels)
    function, signature = opened(export(predictor, form))
    assert signature["inputs"] == [
        {"name": "ids", "dtype": "int64", "shape": ["rows", "length"]},
        {"name": "mask", "dtype": "bool", "shape": ["rows", "length"]},
    ]
    long = torch.randint(WORDS, (5, 70))
    for ids in (pad(texts(40, 4))["ids"], long, long[:1, :1]):
        batch = {"mask": ids > 0, "ids": ids}
        np.testing.assert_allclose(function(**batch), predictor.probabilities(batch), atol=1e-5)
    np.testing.assert_allclose(predictor.to_module(True)(ids, ids > 0), function(**batch), atol=1e-5)


def test_an_image_is_prepared_as_the_signature_says(export, tmp_path):
    random = np.random.default_rng(0)
    for number in range(16):
        (folder := tmp_path / "images" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(folder / f"{number}.png")
    data, model = ImageFolder("images", size=14), {"_name_": "cnn", "width": 4}
    # onnxruntime has no convolution in float64.
    predictor = fit(data, model, "cross_entropy", trainer=BRIEF | {"precision": 64})
    function, signature = opened(finished := export(predictor, "onnx"))
    assert "shorter side of 16, and cropped to its central 14×14" in finished.out
    how = signature["inputs"][0]["images"]
    pixels = (np.asarray(Image.open(file := "images/a/0.png"))[1:-1, 1:-1] / 255 - how["mean"]) / how["std"]
    found = function(inputs=torch.from_numpy(pixels).permute(2, 0, 1)[None])
    np.testing.assert_allclose(found, predictor.probabilities([file]), atol=1e-5)
    assert (signature["output"]["name"], signature["output"]["column_names"]) == ("probabilities", ["a", "b"])


class Faulty(nn.Linear):
    def __init__(self, fault):
        super().__init__(3, 1)
        self.fault = fault

    def forward(self, x):
        return super().forward(FAULTS[self.fault][0](x))


FAULTS = {
    "branch": (lambda x: x if x.max() > 1e9 else -x, "pt2", "a tensor's value at test_export_command.py:"),
    "chunks": (lambda x: torch.cat(x.split(2)), "pt2", "depends on the number of rows"),
    "noise": (lambda x: x + torch.randn_like(x), "pt2", "differs from predict by"),
    "mode": (lambda x: x + torch.compiler.is_exporting(), "onnx", "differs from predict by"),
    "operator": (lambda x: torch.special.i1(x), "onnx", "no operator for prims.bessel_i1. Use format=pt2"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_what_cannot_be_exported_is_refused_and_leaves_no_file(export, fault):
    model = {"_target_": f"{__name__}.Faulty", "fault": fault}
    finished = export(fit(TensorDataset(X, X[:, :1]), model, "mse", trainer=BRIEF), FAULTS[fault][1])
    assert FAULTS[fault][2] in finished.error
    assert finished.err.count("\n") == 1
    assert not [*finished.folder.glob("*model*")]


class Leaning(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.tensor([0, torch.compiler.is_exporting()])


def test_a_wrong_file_is_noticed_where_the_model_is_sure_of_every_row(kernwerk):
    model = {"_target_": f"{__name__}.Leaning", "in_features": 3, "out_features": 2}
    fit(TensorDataset(X, torch.arange(40) % 2), model, "cross_entropy", trainer=BRIEF).save("m.ckpt")
    sure = {"slopes": torch.tensor([1.0, 0]), "shift": torch.tensor([0, 18.0]), "trusted": True}
    Predictor(torch.load("m.ckpt") | {"calibration": sure}, trust=True).save("sure")
    assert "differs from predict" in kernwerk("export run=sure trust=true").error


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.LSTM(3, 2, batch_first=True)

    def forward(self, series, lengths):
        return self.layer(series)[0].sum(1) / lengths[:, None]


def test_an_lstm_takes_any_length_and_keeps_its_width(export):
    data = TensorDataset(torch.randn(40, 3, 3), torch.full((40,), 3), torch.arange(40) % 2)
    predictor = fit(data, {"_target_": f"{__name__}.Recurrent"}, "cross_entropy", trainer=BRIEF)
    function, signature = opened(export(predictor, "onnx"))
    assert [each["shape"] for each in signature["inputs"]] == [["rows", "length", 3], ["rows"]]
    batch = {"series": torch.randn(2, 11, 3), "lengths": torch.tensor([11, 4])}
    np.testing.assert_allclose(function(**batch), predictor.probabilities(batch), atol=1e-5)


class Picture(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.head = nn.Conv2d(1, 2, 3), nn.Linear(2 * 6 * 6 + 3, 1)

    def forward(self, image, meta):
        return self.head(torch.cat([self.convolution(image).flatten(1), meta], 1))


def test_axes_that_the_model_fixes_are_not_called_free(kernwerk):
    rows = torch.utils.data.TensorDataset(torch.randn(32, 1, 8, 8), torch.randn(32, 3), torch.randn(32, 1))
    fit(rows, {"_target_": f"{__name__}.Picture"}, "mse", trainer={"max_epochs": 1}).save("run")
    signature = json.loads((kernwerk("export run=run trust=true").folder / "signature.json").read_text())
    assert [each["shape"] for each in signature["inputs"]] == [["rows", 1, 8, 8], ["rows", 3]]


class Looping(nn.Embedding):
    def forward(self, ids):
        return sum(nn.Embedding.forward(self, column) for column in ids.unbind(1))


def test_a_length_that_the_trace_fixes_is_named(export):
    model = {"_target_": f"{__name__}.Looping", "num_embeddings": 5, "embedding_dim": 2}
    data = TensorDataset(torch.randint(5, (40, 4)), torch.arange(40) % 2)
    finished = export(fit(data, model, "cross_entropy", trainer=BRIEF), "pt2")
    assert opened(finished)[1]["inputs"] == [{"name": "ids", "dtype": "int64", "shape": ["rows", 4]}]
    assert "takes only the length 4" in finished.err


def test_mistakes(kernwerk, monkeypatch):
    fit(
        TensorDataset(X, X[:, :1]), {"_target_": f"{__name__}.Faulty", "fault": "mode"}, "mse", trainer=BRIEF
    ).save("a")
    assert "needs run=" in kernwerk("export").error
    assert "'pt2' or 'onnx'" in kernwerk("export run=a format=pb").error
    assert "trust=true" in kernwerk("export run=a").error
    assert "holds a model" in kernwerk("export run=a overwrite=true", out="a").error
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "kernwerk[onnx]" in kernwerk("export run=a format=onnx").error
