from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch

from kernwerk import Data, KernwerkError, Predictor, Shape, Split, fit, load
from kernwerk_plugins.datasets import Table


@pytest.fixture(scope="module")
def frame():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(50, 5, 200), "site": random.choice([*"ab"], 200)})
    frame["y"] = (frame["x"] - 50) ** 2 + random.normal(size=200)
    frame["kind"] = np.where(frame["y"] > 10, "far", "near")
    return frame


@pytest.fixture(scope="module")
def members_for(frame, tmp_path_factory):
    """Three models of each target. Each holds out other rows, and so has other scalers."""
    file = tmp_path_factory.mktemp("stacks") / "t.csv"
    frame.to_csv(file, index=False)
    tables = {name: Table(str(file), name, features=["x", "site"], holdout=0) for name in ("y", "kind")}
    return {
        target: [
            fit(data, "linear", "mse", {"_name_": "least_squares", "validation_fraction": 0.3}),
            fit(data, "trees", "mse", {"_name_": "boosting", "trees": 5, "validation_fraction": 0.2}),
            fit(data, {"_name_": "mlp", "width": 4}, "hsic", trainer={"max_steps": 5}),  # It has an offset.
        ]
        for target, data in tables.items()
    }


@pytest.mark.parametrize(("target", "answer"), [("y", "scores"), ("kind", "probabilities")])
def test_a_stack_is_the_weighted_mean_also_when_stored_or_exported(target, answer, frame, members_for):
    members, weights = members_for[target], [0.2, 0.5, 0.3]
    expected = np.average([getattr(member, answer)(frame) for member in members], 0, weights)
    Predictor.stack(members, weights).save("stack")
    stack = load("stack")
    np.testing.assert_allclose(getattr(stack, answer)(frame), expected, atol=1e-4)
    module, rows = stack.to_module(answer == "probabilities"), stack.encoding.apply(frame)
    np.testing.assert_allclose(torch.export.export(module, (rows,)).module()(rows), expected, atol=1e-4)
    assert stack.outside_range(frame.assign(x=0))["x"].all()


@pytest.mark.parametrize("order", [1, -1])
def test_a_column_that_is_constant_for_some_members_or_for_all(order):
    x = torch.cat([torch.randn(40, 2, generator=torch.Generator().manual_seed(0)), torch.ones(40, 1)], 1)
    x[:20, 1] = 0
    shape, rows = Shape((3,), ("y",)), Split(x, x.sum(1, keepdim=True))
    members = [fit(Data(shape, each), "linear", "mse", "least_squares") for each in (rows[:20], rows)][
        ::order
    ]
    expected = np.mean([member.predict(x + 1) for member in members], 0)
    np.testing.assert_allclose(Predictor.stack(members, [0.5, 0.5]).predict(x + 1), expected, atol=1e-5)


def test_calibration_takes_the_given_residuals(frame, members_for):
    model = deepcopy(members_for["y"][0])
    rows = frame.assign(x=50, site="a")
    held_out = model.scores(rows)
    targets = held_out[:, 0] + 7.0 * (-1) ** (np.arange(len(frame)) // 2)
    held_out[::2] = np.nan
    lower, upper = model.calibrate(rows, targets, held_out).predict_interval(rows[:1])
    assert upper - lower == pytest.approx(14)
    with pytest.raises(KernwerkError, match="held_out has shape"):
        model.calibrate(frame, frame["y"], held_out[:5])


def test_mistakes(members_for):
    members = members_for["y"][:2]
    with pytest.raises(KernwerkError, match="sum to 1"):
        Predictor.stack(members, [1, 1])
    with pytest.raises(KernwerkError, match="same columns and targets"):
        Predictor.stack([members[0], members_for["kind"][0]], [0.5, 0.5])
    Predictor.stack(members, [0.5, 0.5]).save("stack")
    with pytest.raises(KernwerkError, match="without model="):
        load("stack", model=torch.nn.Linear(3, 1))
