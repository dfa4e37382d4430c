"""`HSICPenalty`, and the penalty on several attributes and given the target that it shares with the loss."""

import io
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import rankdata
from torch import nn

from kernwerk import KernwerkError, KernwerkWarning, Ranks, build, load
from kernwerk_plugins.hsic import GroupHSICLoss, HSICPenalty
from kernwerk_plugins.kernels import RBF
from reference import hsic as textbook
from reference.ranks import on_ranks

pytestmark = pytest.mark.usefixtures("undrawn")
KINDS = ["categorical", "continuous"]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.ReLU(inplace=True), nn.Linear(5, 3)).double()


def batch(rows=60, seed=0):
    """Inputs, classes, and a site and an age on which the inputs depend."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 4, dtype=torch.float64, generator=generator)
    classes, site = torch.randint(3, (2, rows), generator=generator)
    return x[:, :3] + site[:, None], classes, torch.stack([site, (x[:, 0] + x[:, 3]).exp()], 1)


def feature_gram(features):
    variances = features.var(0, correction=0)
    return textbook.gaussian(2.0)(features / (variances + 0.01 * variances.mean()).sqrt())


def attribute_gram(attributes):
    sites = (attributes[:, :1] == attributes[:, 0]).double()
    ranks = torch.from_numpy(rankdata(attributes[:, 1]))[:, None] / len(attributes)
    ages = textbook.gaussian(0.5**0.5 - 0.5)(ranks)
    return sites + ages + sites * ages


def within(strata, first, second, estimator=textbook.unbiased):
    masks = (strata == stratum for stratum in strata.unique())
    return sum(
        mask.double().mean() * estimator(first[mask][:, mask], second[mask][:, mask]) for mask in masks
    )


def assert_same_with_gradients(found, expected, model):
    torch.testing.assert_close(found, expected)
    slopes = (torch.autograd.grad(value, model[0].weight, retain_graph=True) for value in (found, expected))
    torch.testing.assert_close(*slopes, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("estimator", ["biased", "unbiased"])
@pytest.mark.parametrize("given", [None, "target"])
def test_the_penalty_and_the_loss_are_the_textbook_hsic_of_each_class(given, estimator):
    model, (x, classes, attributes) = network(), batch()
    settings = {"given": given, "attribute": KINDS, "feature_kernel": RBF(2.0), "estimator": estimator}
    penalty = HSICPenalty(model, ["0", ""], **settings)
    scores = model(x)
    found = penalty(attributes, classes if given else None)
    layers, strata = (model[0](x), scores), classes if given else 0 * classes
    expected = [
        within(strata, feature_gram(layer), attribute_gram(attributes), getattr(textbook, estimator))
        for layer in layers
    ]
    assert_same_with_gradients(found, sum(expected), model)
    for target in (classes, nn.functional.one_hot(classes).double()):
        total = GroupHSICLoss(weight=7, **settings)(scores, target, x, attributes, layers[0])
        assert_same_with_gradients(
            total, nn.functional.cross_entropy(scores, classes) + 7 * expected[0], model
        )


@pytest.mark.parametrize("kind", ["numbers", "labels", "the number that matters"])
def test_other_targets_are_cut_into_strata(kind):
    rows = 40 if kind == "the number that matters" else 64  # One cut, or two.
    model, (x, _, attributes) = network(), batch(rows)
    other = batch(rows, seed=1)[0][:, 0]
    places, ages = other.argsort().argsort(), attributes[:, 1].argsort().argsort()
    target, strata = {
        "numbers": (other, places // 16),
        "labels": (torch.stack([places % 2, places // 32], 1), places % 2 + places // 32 * 2),
        "the number that matters": (torch.stack([other, attributes[:, 1]], 1), ages // 20),
    }[kind]
    penalty = HSICPenalty(model, "", "target", attribute=KINDS, feature_kernel=RBF(2.0))
    expected = within(strata, feature_gram(model(x)), attribute_gram(attributes))
    assert_same_with_gradients(penalty(attributes, target), expected, model)


@pytest.mark.parametrize("kind", ["classes", "labels", "numbers"])
def test_given_the_target_only_dependence_beyond_it_counts(kind):
    z, a, b = torch.randn(3, 512, 2, generator=torch.Generator().manual_seed(0))
    target = {"classes": (z[:, 0] > 0).long(), "labels": (z > 0).float(), "numbers": z[:, 0]}[kind]
    cause = target.reshape(512, -1).float()
    cause = cause / cause.std()
    attributes, identity = cause + a, nn.Identity()

    @torch.no_grad()
    def penalty(features, given):
        own = HSICPenalty(identity, "", given)
        identity(features)
        return own(attributes, target if given else None)

    unconditional = penalty(cause + b, None)
    assert abs(penalty(cause + b, "target")) < unconditional / 8
    assert penalty(cause + b / 3 + a, "target") > unconditional / 2


def test_a_combination_of_attributes_counts():
    attributes = torch.cartesian_prod(torch.arange(2), torch.arange(2)).repeat(25, 1)
    features = (attributes.sum(1, keepdim=True) % 2).float().requires_grad_()
    penalty = HSICPenalty(identity := nn.Identity(), "", estimator="biased")
    values = [
        penalty(columns) for columns in (attributes[:, 0], attributes) if identity(features) is features
    ]
    assert abs(values[0]) < 1e-6
    assert values[1] > 0.05


def test_classes_that_are_too_small_or_have_one_group_have_no_penalty():
    model, (x, classes, attributes) = network(), batch()
    penalty = HSICPenalty(model, "0", "target")
    model(x)
    value = penalty(classes, classes)
    assert value == 0
    assert not torch.autograd.grad(value, model[0].weight)[0].any()
    model(x)
    with pytest.warns(KernwerkWarning, match="classes of fewer than 4 rows"):
        assert penalty(attributes, torch.arange(60) // 3) == 0


def test_the_bottleneck_is_normalised_hsic_with_the_inputs_less_that_with_the_labels():
    model, (x, classes, _) = network(), batch()
    penalty = HSICPenalty(model, ["0", "2"], beta=5, feature_kernel=RBF(2.0))
    model(x)
    found = penalty(inputs=x, target=classes)

    def normalised(first, second):
        own = textbook.unbiased(first, first) * textbook.unbiased(second, second)
        return textbook.unbiased(first, second) / own.sqrt()

    inputs = textbook.gaussian(torch.pdist(x).quantile(0.5) / 2**0.5)(x)
    labels = (classes[:, None] == classes).double()
    grams = map(feature_gram, (model[0](x), model(x)))
    expected = sum(normalised(gram, inputs) - 5 * normalised(gram, labels) for gram in grams)
    assert_same_with_gradients(found, expected, model)


def test_the_bottleneck_alone_trains_a_layer_to_tell_the_classes():
    torch.manual_seed(0)
    x, layer = torch.randn(90, 10), nn.Linear(10, 1)
    classes = (x[:, 3] > 0).long()
    penalty, optimiser = HSICPenalty(layer, "", beta=5), torch.optim.Adam(layer.parameters(), 0.05)
    for _ in range(60):
        optimiser.zero_grad()
        layer(x)
        penalty(inputs=x, target=classes).backward()
        optimiser.step()
    assert layer.weight[0, 3].abs() > 0.95 * layer.weight.norm()


class Owner(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = network()
        self.penalty = HSICPenalty(self, ["body.0"], "target")

    def forward(self, x, classes, attributes):
        return self.body(x).square().mean() + self.penalty(attributes, classes)


def test_it_survives_copies_pickles_and_state_dicts():
    owner = Owner()
    owner(*batch())
    owner.body(batch(seed=1)[0])  # Leaves an output in a graph.
    torch.save(owner, file := io.BytesIO())
    file.seek(0)
    copies = [deepcopy(owner), torch.load(file, weights_only=False), Owner()]
    copies[-1].load_state_dict(owner.state_dict())
    assert sum(name.endswith("weight") for name in owner.state_dict()) == 2
    expected = owner(*batch(seed=2))
    assert Owner()(*batch(seed=2)) != expected
    for copy in copies:
        assert copy(*batch(seed=2)) == expected
        copy.penalty.remove()
        assert not copy.body[0]._forward_hooks
        with pytest.raises(KernwerkError, match="was removed"):
            copy(*batch())
    owner(*batch())


def test_layers_may_give_tuples_and_dictionaries():
    class Named(nn.Module):
        def forward(self, pair):
            return {"states": pair[0], "other": None}

    x, _, attributes = batch()
    model = nn.Sequential(nn.GRU(1, 2, batch_first=True), Named()).double()
    penalties = [HSICPenalty(model, name, feature_kernel=RBF(2.0), attribute=KINDS) for name in "01"]
    expected = textbook.unbiased(
        feature_gram(model(x[:, :, None])["states"].flatten(1)), attribute_gram(attributes)
    )
    for penalty in penalties:
        torch.testing.assert_close(penalty(attributes), expected)


@pytest.mark.slow
def test_a_compiled_model_and_autocast():
    model, (x, classes, attributes) = network().float(), batch()
    penalty = HSICPenalty(model, "0", "target", feature_kernel=RBF(2.0))
    model(x.float())
    expected = penalty(attributes, classes)
    torch.compile(model, fullgraph=True, backend="aot_eager")(x.float())
    assert_same_with_gradients(penalty(attributes, classes), expected, model)
    with torch.autocast("cpu"):
        model(x.float())
        torch.testing.assert_close(penalty(attributes, classes), expected, rtol=0.02, atol=0)


def test_in_a_lightning_module():
    import pytorch_lightning as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.body = network()
            self.penalty = HSICPenalty(self, ["body"])

        def training_step(self, rows):
            self.body(rows[0])
            return self.penalty(rows[2])

        def validation_step(self, rows):
            seen.append(self.training_step(rows))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

    seen, loader = [], torch.utils.data.DataLoader([batch()] * 10, None)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    pl.Trainer(accelerator="cpu", max_epochs=2, precision=64, **quiet).fit(Module(), loader, loader)
    assert seen[-1] < seen[0] / 4


def train_with_ddp(ranks):
    """The values and the weights. The ranks' shares are uneven."""
    model, values = network(), []
    penalties = HSICPenalty(model, ["0", "2"], "target"), HSICPenalty(model, "2", beta=2, ranks=ranks)
    penalties[0].ranks = ranks
    wrapped = nn.parallel.DistributedDataParallel(model) if ranks.count > 1 else model
    optimiser = torch.optim.SGD(model.parameters(), 0.3)
    for step in range(3):
        x, classes, attributes = (part[ranks.share(61)] for part in batch(61, step))
        optimiser.zero_grad()
        scores = wrapped(x)
        values.append(penalties[0](attributes, classes) + penalties[1](inputs=x, target=classes))
        (values[-1] + 0 * scores.sum()).backward()
        optimiser.step()
    return torch.stack(values).detach(), model.state_dict()


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_two_ranks_give_what_one_gives():
    for found in on_ranks(train_with_ddp):
        torch.testing.assert_close(found, train_with_ddp(Ranks()), atol=1e-9, rtol=0)


def test_refusals():
    model, (x, classes, attributes) = network(), batch()

    def call(*arguments, on=x, inputs=None, **settings):
        penalty = HSICPenalty(model, "0", **settings)
        model(on)
        return penalty(*arguments, inputs=inputs)

    def frozen():
        model.requires_grad_(False)
        call(classes)

    for message, attempt in {
        "no layer '00'. The closest names are '0'": lambda: HSICPenalty(model, "00"),
        "one or more of its layers": lambda: HSICPenalty(model, []),
        "given": lambda: HSICPenalty(model, "0", "label"),
        "does not work with given or rank": lambda: HSICPenalty(model, "0", "target", beta=1),
        "has not run": lambda: HSICPenalty(model, "0")(classes),
        "takes groups and target": lambda: call(classes, given="target"),
        "takes groups, and nothing else": lambda: call(classes, classes),
        "takes target and inputs": lambda: call(classes, beta=1),
        "as a tensor": lambda: call(classes.numpy()),
        "gave 9 for a batch of 60": lambda: call(classes, on=x[:9]),
        "1 entries for 2 attributes": lambda: call(attributes, attribute=["auto"]),
        "in the groups": lambda: call(attributes / 0),
        "in the target": lambda: call(attributes, x / 0, given="target"),
        "such as tokens": lambda: call(None, classes, inputs=classes, beta=1),
        "no gradient reaches": frozen,
    }.items():
        with pytest.raises(KernwerkError, match=message):
            attempt()


@pytest.fixture
def people():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(300, 3)), columns=[*"aby"])
    frame["sex"], frame["age"] = random.choice(["f", "m"], 300), random.integers(18, 80, 300)
    frame["region"], frame["clinic"] = random.integers(12, size=300), np.arange(300) // 10
    frame["a"] += (frame.sex == "f") + frame.age / 30
    frame["hired"], frame["row"] = frame.a + frame.y > 2, np.arange(300) + random.random(300) / 2
    frame = frame.sample(frac=1, random_state=0)
    frame.to_csv("t.csv", index=False)
    return frame.set_index(frame.row.astype(int))


def table(**settings):
    return build("data", {"_name_": "table", "path": "t.csv", "target": "row", **settings})


@pytest.mark.parametrize("held_out", [{}, {"group": "clinic"}, {"cv": "time"}], ids=str)
def test_a_table_gives_each_row_its_attributes_and_is_split_as_without_them(held_out, people):
    names = ["sex", "age", "region"]
    people[people.sex == "m"][:20].to_csv("test.csv", index=False)
    settings = {"test_path": "test.csv", "categorical": "region", **held_out}
    data, plain = table(sensitive=names, **settings).load(0), table(drop=names, **settings).load(0)
    assert (data.shape, data.continuous_groups) == (plain.shape, (False, True, False))
    assert "Sensitive attributes: 'sex' (2 categories), 'age' (continuous), 'region' (12" in str(data.notes)
    regions = {}
    for name in ("train", "source", "target"):
        split = getattr(data, name)
        assert torch.equal(split.targets, getattr(plain, name).targets)
        rows = people.loc[split.targets[:, 0].long().numpy()]
        np.testing.assert_array_equal(split.groups[:, :2], np.c_[rows.sex == "m", rows.age])
        pairs = zip(rows.region, split.groups[:, 2].tolist(), strict=True)
        assert all(regions.setdefault(region, code) == code for region, code in pairs)
    assert len(set(regions.values())) == 12
    assert "age" in table(sensitive=names, features=["a", "age"]).load(0).shape.columns


def test_a_table_with_bad_attributes(people):
    people.assign(age=people.age.mask(people.index < 7), one="a").to_csv("t.csv", index=False)
    people.drop(columns="age").to_csv("test.csv", index=False)
    with pytest.warns(
        KernwerkWarning, match="Dropped 7 of 300 rows in which the sensitive attribute 'age' is"
    ):
        assert len(table(sensitive="age", holdout=0).load(0).train) == 293
    people.assign(one="a").to_csv("t.csv", index=False)
    with pytest.warns(KernwerkWarning, match="lacks some sensitive attributes"):
        assert table(sensitive="age", drop="one", test_path="test.csv").load(0).target.groups is None
    for message, call in {
        "is the target and the sensitive": lambda: table(sensitive="row").load(0),
        "has only one value": lambda: table(sensitive="one").load(0),
        "takes no data.sensitive": lambda: table(sensitive="sex").rows(),
    }.items():
        with pytest.raises(KernwerkError, match=message):
            call()


def test_a_run_penalises_the_attributes_as_a_direct_call_does():
    (x, classes, attributes), model = batch(), network()
    table, indices = attributes.unique(dim=0, return_inverse=True)
    told, direct = GroupHSICLoss(given="target"), GroupHSICLoss(given="target", attribute=KINDS)
    told.attributes, told.continuous_groups = table, (False, True)
    assert told(model(x), classes, x, indices, model[0](x)) == direct(
        model(x), classes, x, attributes, model[0](x)
    )


def test_a_run_with_sensitive_attributes_resumes_exactly_and_predicts_without_them(kernwerk, people):
    run = (
        "data=table data.path=t.csv data.target=hired data.features=[a,b] data.sensitive=[sex,age] model=mlp "
        "data.holdout=0.3 loss=group_hsic solver.schedule=constant solver.patience=null"
    )
    kernwerk(run, "loss.given=target trainer.max_epochs=1", out="cut")
    runs = [
        kernwerk(run, "loss.given=target trainer.max_epochs=2"),
        kernwerk(run, "loss.given=target trainer.max_epochs=2 resume=true", out="cut"),
        kernwerk(run, "loss.given=target loss.attribute=[auto,categorical] trainer.max_epochs=2"),
    ]
    assert [each.code for each in runs] == [0, 0, 0]
    whole, resumed, other = (load(each.folder).scores(people[["a", "b"]]) for each in runs)
    np.testing.assert_array_equal(resumed, whole)
    assert "source/accuracy/sex=f" in runs[0].metrics
    assert not np.array_equal(other, whole)
