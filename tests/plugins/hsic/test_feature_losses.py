"""Losses on learned features."""

from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import ks_2samp, rankdata
from torch import nn
from torch.nn import functional

from kernwerk import KernwerkError, Loss, Problem, Ranks, Shape, Split, build, fit, load
from kernwerk.lightning import KernwerkModule
from kernwerk_plugins.hsic import CKA, FeatureHSICLoss, GroupHSICLoss, HSICLoss, cka
from kernwerk_plugins.kernels import RBF
from kernwerk_plugins.losses import AbsoluteError, GroupDRO, SquaredError, WeightedSum
from kernwerk_plugins.models import MLP
from reference import hsic as textbook
from reference.ranks import on_ranks, run_on

pytestmark = pytest.mark.usefixtures("undrawn")


def batch(rows=41, seed=0):
    """Prediction, target, inputs, groups, and features that depend on the groups."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(rows, 12, dtype=torch.float64, generator=generator)
    prediction, target, inputs, features = values.split(3, 1)
    groups = torch.randint(3, (rows,), generator=generator)
    return (
        prediction.clone().requires_grad_(),
        target,
        inputs,
        groups,
        (features + groups[:, None]).requires_grad_(),
    )


def test_feature_hsic_is_the_textbook_hsic_and_cannot_collapse_the_features():
    prediction, target, inputs, _, features = batch()
    value = FeatureHSICLoss(RBF(2.0), RBF(1.0))(prediction, target, inputs, features=features)
    expected, _, slope = textbook.value_and_gradients(
        features, target - prediction, textbook.gaussian(2.0), textbook.gaussian(1.0)
    )
    value.backward()
    torch.testing.assert_close((value, prediction.grad), (expected, -slope))
    assert features.grad is None


@pytest.mark.parametrize("estimator", ["biased", "unbiased"])
def test_the_group_penalty_is_hsic_under_the_delta_kernel(estimator):
    prediction, target, inputs, groups, features = batch()
    value = GroupHSICLoss(None, 7, RBF(2.0), estimator)(prediction, target, inputs, groups, features)
    variances = features.var(0, correction=0)
    gram = textbook.gaussian(2.0)(features / (variances + 0.01 * variances.mean()).sqrt())
    penalty = getattr(textbook, estimator)(gram, (groups[:, None] == groups).double())
    expected = (prediction - target).square().mean() + 7 * penalty
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(*(torch.autograd.grad(v, (prediction, features)) for v in (value, expected)))


def test_a_continuous_attribute_gets_a_gaussian_kernel_on_its_ranks():
    prediction, target, inputs, _, features = batch()
    age = features.detach()[:, 0].exp().round(decimals=1)

    def penalty(groups, **settings):
        losses = (GroupHSICLoss(None, weight, RBF(2.0), **settings) for weight in (1, 0))
        return torch.sub(*(loss(prediction, target, inputs, groups, features) for loss in losses))

    variances = features.var(0, correction=0)
    gram = textbook.gaussian(2.0)(features / (variances + 0.01 * variances.mean()).sqrt())
    ranks = torch.from_numpy(rankdata(age))[:, None] / len(age)
    expected = textbook.unbiased(gram, textbook.gaussian(0.5**0.5 - 0.5)(ranks))
    torch.testing.assert_close(penalty(age), expected)
    torch.testing.assert_close(penalty((10 * age).round().long(), attribute="continuous"), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "is_continuous"),
    [(np.arange(60) % 20 / 3, True), (np.arange(60) ** 2, True), (np.arange(60) % 20, False)],
    ids=["fractions", "incomes", "codes"],
)
def test_a_run_knows_a_column_of_measurements(column, is_continuous, tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=[*"aby"])
    frame.assign(g=column).to_csv(tmp_path / "t.csv", index=False)
    data = build("data", {"_name_": "table", "path": str(tmp_path / "t.csv"), "target": "y", "group": "g"})
    found, expected, other = (
        fit(data.load(0), "mlp", GroupHSICLoss(attribute=attribute), trainer={"max_epochs": 2}).predict(frame)
        for attribute in ("auto", *["categorical", "continuous"][:: -1 if is_continuous else 1])
    )
    assert np.array_equal(found, expected)
    assert not np.array_equal(found, other)


def test_a_run_that_began_with_categorical_groups_resumes_with_them():
    given = {"attribute": "auto"}
    assert GroupHSICLoss.resumed_settings({}, given) == {"attribute": "categorical"}
    assert GroupHSICLoss.resumed_settings(given, given) == given


def test_groups_are_names_and_the_features_scale_does_not_count():
    *rows, groups, features = batch()
    value = GroupHSICLoss()(*rows, groups, features)
    assert GroupHSICLoss()(*rows, torch.tensor([1000, -5, 3])[groups], features) == value
    torch.testing.assert_close(GroupHSICLoss()(*rows, groups, 1e-4 * features + 3), value)
    assert GroupHSICLoss()(*rows, groups.roll(1), features) < value - 1


@pytest.mark.filterwarnings("ignore:The kernel on the features is nearly constant")
@pytest.mark.parametrize("case", ["one group", "a group for each row", "dead features"])
def test_where_nothing_can_depend_there_is_no_penalty(case):
    prediction, target, inputs, groups, features = batch()
    groups = {"one group": 0 * groups, "a group for each row": torch.arange(len(groups))}.get(case, groups)
    seen = 0 * features if case == "dead features" else features
    value = GroupHSICLoss()(prediction, target, inputs, groups, seen)
    torch.testing.assert_close(value, functional.mse_loss(prediction, target))
    torch.testing.assert_close(torch.autograd.grad(value, features)[0], torch.zeros_like(features))


def test_the_base_is_cross_entropy_for_classes_and_stays_so():
    prediction, target, *rest = batch()
    labels, soft = target.argmax(1), target.softmax(1)
    for classes in (labels, functional.one_hot(labels).double()):
        loss, reloaded = GroupHSICLoss(weight=0), GroupHSICLoss(weight=0)
        assert not loss.needs_classes
        expected = functional.cross_entropy(prediction, labels)
        torch.testing.assert_close(loss(prediction, classes, *rest), expected)
        reloaded.load_state_dict(loss.state_dict())
        assert reloaded.needs_classes
        assert reloaded(prediction, soft, *rest) == functional.cross_entropy(prediction, soft)
    ones = torch.ones_like(target[:, :1])
    assert GroupHSICLoss(weight=0)(prediction[:, :1], ones, *rest) == (prediction[:, :1] - 1).square().mean()
    given = GroupHSICLoss(AbsoluteError(), weight=0)
    assert given(prediction, target, *rest) == functional.l1_loss(prediction, target)


def test_the_base_is_binary_cross_entropy_for_labels_even_if_they_are_one_hot():
    prediction, target, *rest = batch()
    labels = functional.one_hot(target.argmax(1)).double()
    module = KernwerkModule(torch.nn.Identity(), GroupHSICLoss(weight=0), batch={"task": "multilabel"})
    assert module.loss(prediction, labels, *rest) == functional.binary_cross_entropy_with_logits(
        prediction, labels
    )
    assert module.loss.needs_labels


def test_refusals():
    *rows, groups, features = batch()
    for message, call in {
        "as features=": lambda: FeatureHSICLoss()(*rows),
        "as groups=": lambda: GroupHSICLoss()(*rows, groups[:, None, None], features),
        "in the groups": lambda: GroupHSICLoss()(*rows, groups / 0, features),
        "no trained layer": lambda: GroupHSICLoss()(*rows, groups, features.detach()),
        "NaN": lambda: GroupHSICLoss()(*rows, groups, features / 0),
        "paired rows": lambda: GroupHSICLoss()(*rows, groups[:9], features[:9]),
        "needs no warm start": lambda: GroupHSICLoss(HSICLoss()),
        "weight is -1": lambda: GroupHSICLoss(weight=-1),
        "ignoring the features": lambda: GroupHSICLoss(feature_kernel=RBF(learnable=True)),
    }.items():
        with pytest.raises(KernwerkError, match=message):
            call()


class Decay(Loss):
    needs_features = True

    def forward(self, prediction, target, inputs, features):
        return features.square().mean()

    def fit(self, prediction, target, inputs, features):
        self.fitted_to = features


def test_losses_made_of_others_pass_the_features_on():
    *rows, groups, features = batch()
    total = WeightedSum([SquaredError(), GroupHSICLoss(), GroupDRO(decay := Decay(), 0)], [1, 2, 3])
    assert (total.needs_features, total.monitored) == (True, "validation_loss")
    total.fit(*rows, features=features)
    assert decay.fitted_to is features
    by_group = sum(features[groups == group].square().mean() for group in range(3)) / 3
    expected = SquaredError()(*rows) + 2 * GroupHSICLoss()(*rows, groups, features) + 3 * by_group
    torch.testing.assert_close(total(*rows, groups=groups, features=features), expected)


def features_of(model, inputs):
    rows = Split(inputs, inputs)
    return Problem(model, Decay(), rows, seed=0).forward(rows)[1].features


def test_features_are_what_the_last_linear_layer_gets_before_dropout_or_a_named_layers_output():
    x, model = torch.randn(9, 3), MLP(Shape((3,), ("y",)), width=5)
    named = deepcopy(model)
    assert torch.equal(features_of(model, x), model.layers[:-2](x))
    named.feature_layer = "layers.1"
    assert torch.equal(features_of(named, x), model.layers[1](x))
    model(x)
    assert torch.equal(features_of(deepcopy(model), 2 * x), model.layers[:-2](2 * x))


def test_a_model_without_features_is_refused():
    misnamed = nn.Sequential(nn.Linear(3, 1))
    misnamed.feature_layer = "body"
    for model, message in ((nn.Tanh(), "no linear layer"), (misnamed, "names no layer")):
        with pytest.raises(KernwerkError, match=message):
            features_of(model, torch.randn(9, 3))


def train_in_own_loop(ranks):
    """For each loss: its values, then the weights and the bandwidth. The ranks' shares are uneven."""
    found = {}
    for cls in (FeatureHSICLoss, GroupHSICLoss):
        torch.manual_seed(0)
        model, loss = nn.ModuleList([nn.Linear(3, 4), nn.Linear(4, 3)]).double(), cls(ranks=ranks)
        values = []
        for step in range(4):
            _, target, inputs, groups, _ = (part[ranks.share(41)] for part in batch(seed=step))
            features = model[0](inputs).tanh()
            more = {"groups": groups} if loss.needs_groups else {}
            values.append(loss(model[1](features), target, inputs, features=features, **more))
            slopes = torch.autograd.grad(values[-1], list(model.parameters()))
            for parameter, slope in zip(model.parameters(), slopes, strict=True):
                parameter.data -= 0.3 * ranks.sum(slope) / ranks.count
        found[cls.__name__] = torch.stack(values).detach(), model.state_dict(), loss.feature_kernel.sigma
    return found


def simulated(groups, seed):
    # Here, since the ranks' processes have no scripts/ on their path.
    from benchmarks.accuracy import feature_losses

    return feature_losses.simulated(groups, seed)


@pytest.fixture
def sites():
    rows = simulated(4, seed=0).train[:300]
    frame = pd.DataFrame(rows.inputs[:, :4].numpy(), columns=[*"abcd"])
    frame["y"], frame["kind"] = frame.a + frame.c, np.where(rows.targets, "up", "down")
    frame["site"], frame["renamed"] = rows.groups.numpy(), np.array([*"qzam"])[rows.groups]
    frame.to_csv("t.csv", index=False)
    return frame


TABLE = "data=table data.path=t.csv data.features=[a,b,c,d] model=mlp model.width=8 trainer.precision=64"
STEADY = "model.dropout=0 solver.schedule=constant solver.patience=null solver.warm_start=false"
RUNS = ["loss=feature_hsic data.target=y", "loss=group_hsic data.target=kind data.group=site"]


def scores(finished, frame):
    assert finished.code == 0, finished.err
    return load(finished.folder).scores(frame)


@pytest.mark.slow
@pytest.mark.parametrize("run", RUNS)
def test_a_resumed_run_ends_as_an_uninterrupted_one(run, kernwerk, sites):
    whole = kernwerk(TABLE, STEADY, run, "trainer.max_epochs=3")
    kernwerk(TABLE, STEADY, run, "trainer.max_epochs=1", out="cut")
    resumed = kernwerk(TABLE, STEADY, run, "trainer.max_epochs=3 resume=true", out="cut")
    np.testing.assert_array_equal(scores(resumed, sites), scores(whole, sites))


DIVIDED = f"{TABLE} {STEADY} trainer.max_epochs=3 trainer.accelerator=cpu solver.batch_size=33"
SORTED = torch.linspace(-2, 2, 41)


def on_two(ranks):
    """One launch serves an own loop, the CKA metric and two runs."""
    own_loop, metric = train_in_own_loop(ranks), CKA(RBF())
    metric.update(SORTED[ranks.share(41)], SORTED[ranks.share(41)].exp())
    alignment = metric.compute()
    codes = [run_on(ranks, f"{DIVIDED} {run} trainer.devices=2 out=two{k}")[0] for k, run in enumerate(RUNS)]
    return own_loop, alignment, codes


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_two_ranks_give_what_one_gives_and_keep_one_bandwidth(kernwerk, sites):
    first, second = on_ranks(on_two)
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    own_loop, alignment, codes = first
    torch.testing.assert_close(own_loop, train_in_own_loop(Ranks()), atol=1e-10, rtol=0)
    assert alignment.item() == pytest.approx(cka(SORTED, SORTED.exp(), RBF()).item())
    assert codes == [0, 0]
    for k, run in enumerate(RUNS):
        one = scores(kernwerk(DIVIDED, run, "trainer.devices=1"), sites)
        np.testing.assert_allclose(load(f"two{k}").scores(sites), one, atol=1e-6)


@pytest.mark.parametrize(("target", "base"), [("y", "mse"), ("kind", "cross_entropy")])
def test_a_run_takes_the_base_from_the_target_and_ignores_the_groups_names(target, base, kernwerk, sites):
    settings = TABLE, f"loss=group_hsic data.target={target} trainer.max_epochs=2"
    usual = kernwerk(*settings, "data.group=site")
    spelt_out = kernwerk(*settings, f"data.group=renamed loss.base={base}")
    np.testing.assert_array_equal(scores(usual, sites), scores(spelt_out, sites))


@pytest.mark.parametrize(
    ("group", "attribute"),
    [("age", "continuous"), *((name, "categorical") for name in ("code", "text", "site"))],
)
def test_whole_years_are_continuous_and_as_many_codes_are_not(group, attribute, kernwerk):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(400, 5)), columns=[*"abcdy"])
    frame["age"] = random.integers(18, 68, 400)
    frame["code"], frame["a"] = random.permutation(68)[frame.age], frame.a + frame.age / 15
    frame["text"], frame["site"] = "aged " + frame.age.astype(str), frame.age
    if group == "site":  # In order, but each with an effect of its own.
        frame["b"] += 2 * random.normal(size=68)[frame.site]
    frame.to_csv("t.csv", index=False)
    settings = TABLE, f"loss=group_hsic data.target=y data.group={group} trainer.max_epochs=1"
    chosen, given = kernwerk(*settings), kernwerk(*settings, f"loss.attribute={attribute}")
    np.testing.assert_array_equal(scores(chosen, frame), scores(given, frame))


def test_the_command_line_names_what_is_missing(kernwerk, sites):
    table = "data=table data.path=t.csv data.features=[a,b] data.target=y loss=group_hsic"
    assert "data.group=COLUMN" in kernwerk(table).error
    assert "model=mlp" in kernwerk(table, "data.group=site model=linear").error


def test_the_penalty_narrows_the_gap_between_groups_at_some_cost():
    data, found = simulated(2, seed=7), {}
    for weight in (0, 300):
        loss, solver = {"_name_": "group_hsic", "weight": weight}, {"_name_": "gradient", "patience": None}
        model = fit(data, {"_name_": "mlp", "width": 32}, loss, solver, trainer={"max_epochs": 8})
        margin = np.diff(model.scores(data.source.inputs.numpy()))[:, 0]
        gap = ks_2samp(*(margin[data.source.groups == group] for group in (0, 1))).statistic
        found[weight] = np.mean((margin > 0) == data.source.targets.numpy()), gap
    assert found[300][1] < found[0][1] / 2
    assert found[0][0] > found[300][0] > 0.7


def test_a_feature_kernel_from_a_config_follows_the_features():
    for name in ("feature_hsic", "group_hsic"):
        assert build("loss", name).feature_kernel.momentum == 0.1
