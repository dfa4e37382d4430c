"""A trained model's metrics in the target's own units, their standard errors, and a simple baseline."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from kernwerk._data.dataset import Data
from kernwerk._data.groups import Grouping
from kernwerk._data.lazy import Samples
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError, KernwerkWarning
from kernwerk._interfaces.data import Shape, Split
from kernwerk._interfaces.solver import Problem
from kernwerk._interfaces.task import Run
from kernwerk._prediction.known import NEW, SURE
from kernwerk._prediction.pipeline import EncodedRows
from kernwerk._prediction.predictor import Predictor, pipeline_of, predict_logits, scores_and_quantiles
from kernwerk._registry.components import build
from kernwerk._registry.metrics import Metrics, compute_metrics
from kernwerk._training.preparation import PreparedData, latest_rows
from kernwerk._training.refitting import Fitted
from kernwerk.utils import permutation
from kernwerk_conf import RIDGE

#: The splits that play no part in training, in the order in which they are shown.
TEST_SPLITS = ("source", "known", "target")
#: The level of the intervals whose coverage the report gives.
LEVEL = 0.9
# Those of the calibration plot. A split with more targets than the limit gets only two, to bound the memory.
_LEVELS, _FEW_LEVELS, _MAX_TARGETS = (0.2, 0.4, 0.6, 0.8, LEVEL, 0.95), (0.5, LEVEL), 1_000_000
# The jackknife leaves out one block at a time, and merges blocks beyond this many. A user's metric has to be
# computed anew each time.
_MAX_PARTS, _MAX_PARTS_FOR_USER_METRICS = 5000, 20

# Rows × inputs × the lesser of the two, over all fits: a few seconds at most. Longer tables are sampled.
_MAX_WORK = 1e10
# More rows hardly change a linear fit, and a smaller sample of them would be an unfair baseline.
_MAX_ROWS, _MIN_SAMPLE = 200_000, 1000


@dataclass(frozen=True)
class Evaluated:
    """A split's targets and scores, in the targets' units. A classifier's scores are calibrated logits."""

    targets: Tensor
    scores: Tensor
    #: For test rows, (n,) integers. Rows that share one depend on each other.
    blocks: Tensor | None = None
    #: For a regression's test rows, by level: whether each target lies in its interval, (n, outputs).
    covered: dict[float, Tensor] = field(default_factory=dict)
    groups: Tensor | None = None


@dataclass(frozen=True)
class Measured:
    """A split's metrics by name. With several outputs, NAME/OUTPUT is that of one of them."""

    rows: int
    values: dict[str, float]
    #: The standard errors, for test rows.
    errors: dict[str, float]
    baseline: "Measured | None" = None
    #: By attribute and group, the built-in metrics of its rows.
    groups: "dict[str, dict[str, Measured]]" = field(default_factory=dict)


@dataclass(frozen=True)
class Baseline:
    #: "ridge", "mean" or "majority".
    name: str
    description: str
    #: For each test split, (n, outputs) scores in the targets' units.
    scores: dict[str, Tensor]


@dataclass(frozen=True)
class Evaluation:
    splits: dict[str, Evaluated]
    #: For each of those, and for "folds" if the training rows were cross-validated.
    measured: dict[str, Measured]
    baseline: Baseline
    user_metrics: list[str]


def evaluate(fitted: Fitted, data: PreparedData, metrics: Metrics, run: Run) -> Evaluation:
    """Predict each split, and measure the predictions beside a baseline's."""
    pipeline, splits = pipeline_of(fitted.predictor), {}
    for name, split in data.splits.items():
        if name == "train" and fitted.train_outputs is not None:
            scores = pipeline.outputs_to_scores(fitted.train_outputs)
            targets = split.targets.cpu() if data.shape.classification else split.targets.cpu().double()
            splits[name] = Evaluated(targets, pipeline.scores_to_logits(scores))
        else:
            splits[name] = _predict(
                fitted.predictor, name, split, run.ranks, _known_by_name(split, data.given)
            )
    for name, fit_without in fitted.tests.items():  # Test rows that the stored model has trained on.
        test = fit_without()
        if test:
            splits[name] = _predict(test.predictor, name, test.rows, run.ranks, test.named)

    baseline = _fit_baseline(data, "source" in splits, run.seed)
    measured = {
        name: measure(split, splits["train"], data.shape, metrics, baseline.scores.get(name))
        for name, split in splits.items()
    }
    grouping = Grouping.of(data.given)
    for name in splits.keys() - {"train"}:
        for attribute, masks in grouping.members(splits[name].groups):
            parts = {label: _rows_of(splits[name], mask) for label, mask in masks.items()}
            measured[name].groups[attribute] = {
                k: measure(v, splits["train"], data.shape, {}) for k, v in parts.items()
            }
    if fitted.held_out:
        rows, scores = fitted.held_out
        folds = Evaluated(rows.targets, pipeline.scores_to_logits(scores), rows.blocks)
        measured["folds"] = measure(folds, splits["train"], data.shape, metrics)
    return Evaluation(splits, measured, baseline, [*metrics])


def _rows_of(split: Evaluated, rows: Tensor) -> Evaluated:
    return Evaluated(
        split.targets[rows], split.scores[rows], None if split.blocks is None else split.blocks[rows]
    )


def _known_by_name(split: Samples, data: Data) -> Tensor | None:
    """The groups of a second file, where it names them. Those beyond the training groups are new."""
    if data.group_names is None or split is not data.target or split.groups is None:
        return None
    return torch.where(split.groups < len(data.group_names[1]), SURE, NEW)


def _predict(
    predictor: Predictor, name: str, split: Samples, ranks: Ranks, named: Tensor | None
) -> Evaluated:
    """`named` is what their groups' names say of the rows, as in `Router.by_name`."""
    targets, blocks = split.targets.cpu(), None
    if name in TEST_SPLITS:
        blocks = torch.arange(len(split)) if split.blocks is None else split.blocks.cpu()
    if split.blocks is not None and name not in ("known", "target"):  # The other model has trained on them.
        named = torch.full((len(split),), NEW)

    def of_rows(function: Callable[[EncodedRows], Tensor]) -> Tensor:
        if predictor.known and named is not None and isinstance(split, Split):
            return function(EncodedRows(split.inputs, named))
        return split.map_inputs(lambda inputs: function(EncodedRows(inputs)), ranks)

    if predictor.shape.has_probabilities:
        targets = targets.double() if predictor.shape.multilabel else targets
        return Evaluated(
            targets, of_rows(lambda rows: predict_logits(predictor, rows)), blocks, groups=split.groups
        )
    if name not in TEST_SPLITS:
        scores = of_rows(lambda rows: torch.from_numpy(predictor.scores(rows)))
        return Evaluated(targets.double(), scores, groups=split.groups)
    levels = _LEVELS if targets.numel() <= _MAX_TARGETS else _FEW_LEVELS
    # The user has not asked for intervals, so their caveats go into the report alone.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* intervals ", KernwerkWarning)
        ends = [(1 + side * level) / 2 for level in levels for side in (-1, 1)]
        scores, *bounds = of_rows(lambda rows: scores_and_quantiles(predictor, rows, ends)).unbind(1)
    inside = (
        (low <= targets) & (targets <= high) for low, high in zip(bounds[::2], bounds[1::2], strict=True)
    )
    return Evaluated(targets.double(), scores, blocks, dict(zip(levels, inside, strict=True)), split.groups)


def measure(
    split: Evaluated, train: Evaluated, shape: Shape, user_metrics: Metrics, baseline: Tensor | None = None
) -> Measured:
    """`baseline` has another predictor's scores for the same rows."""
    parts = _parts(split, _MAX_PARTS)
    # Each metric on all rows, and then without each part in turn.
    sums = [
        term.sum(0) - term.new_zeros(int(parts.max()) + 2, term.shape[1]).index_add_(0, parts + 1, term)
        for term in _terms(split, train, shape)
    ]
    found = _built_in_metrics(torch.stack(sums), shape)
    values = {name: each[0].item() for name, each in found.items()}
    errors = {name: _jackknife(each[1:]) for name, each in found.items()}
    given = _as_labels(split) if shape.multilabel and user_metrics else split
    values |= compute_metrics(user_metrics, given.scores, given.targets)
    errors |= _user_errors(given, user_metrics)
    other = None
    if baseline is not None:
        other = measure(Evaluated(split.targets, baseline, split.blocks), train, shape, {})
    # NaN means that there was nothing to measure: the target is missing or constant in this split.
    values = {name: value for name, value in values.items() if not math.isnan(value)}
    values = {name: v for name, v in values.items() if name not in user_metrics or math.isfinite(v)}
    errors = {name: errors[name] for name in values if math.isfinite(errors[name])}
    return Measured(len(split.targets), values, errors, other)


def _terms(split: Evaluated, train: Evaluated, shape: Shape) -> Iterator[Tensor]:
    """What the built-in metrics are means of, each (n, outputs). The first counts the known targets."""
    if shape.classification:
        is_right = (split.scores.argmax(1) == split.targets).double()[:, None]
        logs = split.scores.double().log_softmax(1)
        yield from (torch.ones_like(is_right), is_right, -logs.gather(1, split.targets[:, None]))
        # With two classes, both have the same AUC.
        present = [*split.targets.unique().tolist()][-1 if shape.n_outputs == 2 else 0 :]
        aucs = (_auc_terms(logs[:, each], split.targets == each) for each in present)
        yield reduce(torch.add, aucs)[:, None] / len(present)
        return
    if shape.multilabel:
        yield from _label_terms(split)
        return
    residuals, is_known = split.targets - split.scores, ~split.targets.isnan()
    yield is_known.double()
    yield residuals.where(is_known, 0)
    yield residuals.square().where(is_known, 0)
    yield residuals.abs().where(is_known, 0)
    yield (residuals - residuals.nanmean(0)).square().where(is_known, 0)
    yield (split.targets - train.targets.nanmean(0)).square().where(is_known, 0)


def _label_terms(split: Evaluated) -> Iterator[Tensor]:
    is_known, is_true, is_predicted = ~split.targets.isnan(), split.targets > 0.5, split.scores > 0
    is_right, aucs = is_true == is_predicted, torch.zeros_like(split.scores)
    for label, rows in enumerate(is_known.T):
        aucs[rows, label] = _auc_terms(split.scores[rows, label], is_true[rows, label])
    log_losses = functional.softplus(split.scores) - split.scores * split.targets
    are_all_right = (is_right | ~is_known).all(1, keepdim=True)
    for term in (is_known, is_right, log_losses, aucs, is_true & is_predicted, are_all_right):
        yield term.double().where(is_known, 0)


def _auc_terms(scores: Tensor, is_positive: Tensor) -> Tensor:
    """(n,): the AUC plus each row's influence on it. Their mean is the AUC, with DeLong's standard error."""
    (positive, order), negative = scores[is_positive].sort(), scores[~is_positive]
    terms = torch.full_like(scores, math.nan)
    if not (len(positive) and len(negative)):
        return terms
    # Each pair counts from both sides, and a tie as a half.
    places = torch.stack([torch.searchsorted(positive, negative, right=right) for right in (False, True)])
    beaten = 1 - places.double().mean(0) / len(positive)
    beats = places.flatten().bincount(minlength=len(positive) + 1).cumsum(0)[:-1].double() / places.numel()
    terms[is_positive] = ((beats - beaten.mean()) * len(scores) / len(positive))[order.argsort()]
    terms[~is_positive] = (beaten - beaten.mean()) * len(scores) / len(negative)
    return terms + beaten.mean()


def _as_labels(split: Evaluated) -> Evaluated:
    """What users' metrics take: probabilities, and whole labels with none missing."""
    rows = ~split.targets.isnan().any(1)
    blocks = None if split.blocks is None else split.blocks[rows]
    return Evaluated((split.targets[rows] > 0.5).long(), split.scores[rows].sigmoid(), blocks)


def _built_in_metrics(sums: Tensor, shape: Shape) -> dict[str, Tensor]:
    """From (terms, samples, outputs) sums of `_terms`, (samples,) values of each metric."""
    means = (sums[1:] / sums[0]).where(sums[0] > 0, math.nan)
    if shape.classification:
        return dict(zip(("accuracy", "log_loss", "auc"), means[:, :, 0], strict=True))
    if shape.multilabel:
        accuracy, log_loss, auc, hits, all_right = means
        own = {
            "accuracy": accuracy,
            "f1": 2 * hits / (2 * hits + 1 - accuracy),
            "log_loss": log_loss,
            "auc": auc,
        }
        metrics = {name: values.nanmean(1) for name, values in (own | {"exact_match": all_right}).items()}
        return metrics | _of_each_output(own, shape)
    bias, mse, mae, spread, constant = means
    own = {"mse": mse, "mae": mae, "relative_rmse": (mse / constant).sqrt().where(constant > 0, math.nan)}
    # Each is a mean over the outputs that have any target in this split.
    metrics = {name: values.nanmean(1) for name, values in own.items()}
    # Signed biases of several outputs would cancel. Their root mean square keeps mse = bias² + variance.
    metrics["bias"] = bias[:, 0] if shape.n_outputs == 1 else bias.square().nanmean(1).sqrt()
    metrics["residual_variance"] = (spread - (bias - bias[0]).square()).nanmean(1)
    return metrics | _of_each_output(own, shape)


def _of_each_output(metrics: Mapping[str, Tensor], shape: Shape) -> dict[str, Tensor]:
    return {
        f"{name}/{output}": each
        for name, values in (metrics.items() if shape.n_outputs > 1 else ())
        for output, each in zip(shape.outputs, values.T, strict=True)
    }


def _parts(split: Evaluated, most: int) -> Tensor:
    """(n,), numbered from 0. Rows that get no standard error are all one part."""
    if split.blocks is None:
        return torch.zeros(len(split.targets), dtype=torch.long)
    blocks = split.blocks.unique(return_inverse=True)[1]
    # At random, as rows in a regular order could otherwise fill a part with one class.
    return permutation(int(blocks.max()) + 1)[blocks] % most


def _jackknife(estimates: Tensor) -> float:
    """The standard error, from the estimates without each part in turn. NaN with one part."""
    return math.sqrt((len(estimates) - 1) * estimates.var(correction=0)) if len(estimates) > 1 else math.nan


def _user_errors(split: Evaluated, metrics: Metrics) -> dict[str, float]:
    errors, parts = dict.fromkeys(metrics, math.nan), _parts(split, _MAX_PARTS_FOR_USER_METRICS)
    if not parts.any():
        return errors
    for name, metric in metrics.items():
        # A metric may have no value on fewer rows.
        with warnings.catch_warnings(action="ignore"), suppress(KernwerkError):
            rests = (parts != part for part in parts.unique())
            found = [compute_metrics({name: metric}, split.scores[r], split.targets[r])[name] for r in rests]
            errors[name] = _jackknife(torch.tensor(found, dtype=torch.float64))
    return errors


def _fit_baseline(data: PreparedData, is_source_tested: bool, seed: int) -> Baseline:
    """It is fitted to the model's own training rows. Every rank computes the same."""
    train = data.splits["train"]
    tests = {name: rows for name, rows in data.splits.items() if name in TEST_SPLITS}
    latest = latest_rows(data.given)
    if latest and is_source_tested:  # They test a fit without them, so the baseline must not see them either.
        train, tests["source"] = data.given.train, latest
    if data.shape.classification:
        name, what = "majority", "the commonest class of the training rows"
        constant = train.targets.cpu().bincount(minlength=data.shape.n_outputs).double().add(0.5).log()
    elif data.shape.multilabel:
        name, what = "majority", "each label's share of the training rows"
        constant = train.targets.cpu().double().nanmean(0).logit(0.5 / len(train))
    else:
        name, what = "mean", "the mean of the training rows"
        constant = train.targets.cpu().double().nanmean(0)
        in_memory = {key: split for key, split in tests.items() if isinstance(split, Split)}
        is_table = data.shape.is_flat and len(in_memory) == len(tests) > 0
        ridge = _fit_ridge(data, train, in_memory, seed) if is_table and isinstance(train, Split) else None
        if ridge is not None:
            return ridge
    return Baseline(name, what, {key: constant.expand(len(split), -1) for key, split in tests.items()})


@torch.no_grad()
def _fit_ridge(data: PreparedData, train: Split, tests: Mapping[str, Split], seed: int) -> Baseline | None:
    """None if it would take long."""
    width, outputs = data.shape.n_features, torch.arange(data.shape.n_outputs)
    fits = outputs.split(1) if train.targets.isnan().any() else (outputs,)  # Each on the rows that it has.
    per_input = _MAX_WORK / len(fits) / width
    rows = min(len(train), _MAX_ROWS, int(max(per_input / width, per_input**0.5)))
    if rows < min(len(train), _MIN_SAMPLE):
        return None
    order = permutation(len(train), seed)
    models = []
    for own in fits:
        chosen = order[~train.targets[:, own].isnan().any(1).cpu()[order]][:rows]
        x = data.inputs.apply(train.inputs[chosen].cpu(), torch.float64)
        sample = Split(x, data.targets.apply(train.targets[chosen].cpu(), torch.float64)[:, own])
        factory, loss, solver = (build(kind, config) for kind, config in RIDGE.items())
        models.append(factory(Shape((width,), tuple(own.tolist()))).double())
        solver.start(Problem(models[-1], loss, sample, seed))
        solver.step(sample)

    def scores(split: Split) -> Tensor:
        x = data.inputs.apply(split.inputs.cpu(), torch.float64)
        return data.targets.undo(torch.cat([model(x) for model in models], 1))

    which = "the same" if rows == len(train) else f"{rows:,} of the"
    what = f"ridge regression on {which} training rows"
    return Baseline("ridge", what, {name: scores(split) for name, split in tests.items()})
