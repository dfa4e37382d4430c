"""The stack: a weighted mean of the methods, by their errors on held-out groups."""

from collections.abc import Sequence

import numpy as np
import torch

from kernwerk_plugins.datasets import TableRows
from kernwerk_plugins.linalg import minimise_on_simplex
from kernwerk_plugins.shift._compare.folds import FoldPlan
from kernwerk_plugins.shift._compare.methods import STACK
from kernwerk_plugins.shift._compare.outcome import MethodOutcome, row_residuals
from kernwerk_plugins.shift._statistics import group_weights

# As a share of the best method's error, over the number of groups: a penalty that evens out the weights. A
# few groups say little about which of two good methods suits the next one.
_EVENNESS = 0.5
# What a group's squared mean residual counts for. It is a single observation, however many rows it has.
_OFFSET_SHARE = 0.3
# A member is not worth a fit with a smaller weight, or if it saves a smaller share of the error.
_LEAST_WEIGHT, _LEAST_GAIN = 0.05, 0.002


def stack_outcomes(
    outcomes: Sequence[MethodOutcome], rows: TableRows, plan: FoldPlan
) -> MethodOutcome | None:
    """Nested: an outer fold's weights come from its inner folds, in which its own rows have no part."""
    members = [
        each
        for each in outcomes
        if not each.method.is_weighted and all(np.isfinite(p).all() for p in each.inner)
    ]
    if len(members) < 2:
        return None

    # Methods with one model, such as a network under several losses, share one prior weight.
    models = [each.method.model for each in members]
    prior = 1 / np.array([models.count(model) for model in models])

    def weights_from(predictions: np.ndarray, numbers: np.ndarray, among: np.ndarray) -> np.ndarray:
        return stack_weights(row_residuals(rows, predictions, numbers, among), plan.groups[numbers], prior)

    shifted = np.full((max(len(each.shifted) for each in members), *members[0].random.shape), np.nan)
    by_fold, inner = [], []
    for k, fold in enumerate(plan.outer):
        predictions = np.stack([each.inner[k] for each in members])
        by_fold.append(weights_from(predictions, plan.tuning_rows(k), fold.train))
        inner.append(np.tensordot(by_fold[k], predictions, 1))
        parts = zip(by_fold[k], members, strict=True)
        shifted[:, fold.test] = sum(weight * each.shifted[:, fold.test] for weight, each in parts)
    held_out = np.stack([each.held_out(plan) for each in members])
    known = np.flatnonzero(np.isfinite(held_out[0, :, 0]))
    weights = np.stack([*by_fold, weights_from(held_out[:, known], known, known)])
    at_random = np.stack([each.random for each in members])
    random = np.tensordot(weights[-1], at_random, 1)
    for own, fold in zip(by_fold, plan.outer, strict=True):
        random[fold.spare] = np.tensordot(own, at_random[:, fold.spare], 1)
    settings = [_format_weights(members, each) for each in weights]
    weighted = [*zip(members, weights.T, strict=True)]
    return MethodOutcome(STACK, shifted, random, settings[:-1], settings[-1], 0.0, inner, weighted)


def stack_weights(residuals: np.ndarray, groups: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """(methods,) on the simplex, from (methods, rows, outputs) residuals, which are NaN without a target."""
    is_known, residuals = np.isfinite(residuals[:1]), np.nan_to_num(residuals)
    for own in (groups == group for group in np.unique(groups)):
        means = residuals[:, own].sum(1, keepdims=True) / np.maximum(
            is_known[:, own].sum(1, keepdims=True), 1
        )
        residuals[:, own] -= (1 - _OFFSET_SHARE**0.5) * means * is_known[:, own]
    flat = (residuals * np.sqrt(group_weights(groups))[:, None]).reshape(len(residuals), -1)
    moments = flat @ flat.T
    moments /= max(moments.diagonal().min(), 1e-12 * moments.max(), 1e-300)
    # On the simplex, Σ w²/prior is the χ² distance to the prior, plus 1.
    penalised = moments + _EVENNESS / len(np.unique(groups)) * np.diag(prior.mean() / prior)

    def among(kept: np.ndarray) -> np.ndarray:
        weights = np.zeros(len(moments))
        weights[kept] = minimise_on_simplex(torch.from_numpy(penalised[np.ix_(kept, kept)])).numpy()
        weights[weights < min(_LEAST_WEIGHT, weights.max())] = 0
        return weights / weights.sum()

    def error(weights: np.ndarray) -> float:
        return float(weights @ moments @ weights)

    # Backward elimination, since the penalty gives some weight to every method that is not far behind.
    weights = among(np.arange(len(moments)))
    while np.count_nonzero(weights) > 1:
        kept = np.flatnonzero(weights)
        fewer = min((among(kept[kept != member]) for member in kept), key=error)
        if error(fewer) > (1 + _LEAST_GAIN) * error(weights):
            break
        weights = fewer
    return weights


def _format_weights(members: Sequence[MethodOutcome], weights: np.ndarray) -> str:
    order = np.argsort(-weights, kind="stable")
    return ", ".join(f"{weights[k]:.0%} {members[k].method.name}" for k in order if weights[k])
