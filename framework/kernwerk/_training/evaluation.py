"""A trained model's metrics, in the target's own units."""

import math
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from kernwerk._data.lazy import LazySplit, map_inputs
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkWarning
from kernwerk._interfaces.data import Shape, Split
from kernwerk._prediction.predictor import Predictor
from kernwerk._registry.metrics import Metrics, compute_metrics

TEST_SPLITS = ("source", "target")
#: The level of the intervals whose coverage the report gives.
LEVEL = 0.9


@dataclass(frozen=True)
class Evaluated:
    """A split's targets and scores, in the targets' units."""

    targets: Tensor
    scores: Tensor
    #: For a regression's test rows: whether each target lies in its interval, (n, outputs).
    covered: Tensor | None = None


def scores_of(predictor: Predictor, split: Split | LazySplit, ranks: Ranks) -> Tensor:
    """The (n, outputs) scores. Each rank computes its shard, and a lazy split is read in batches."""
    return map_inputs(lambda inputs: torch.from_numpy(predictor._scores(inputs)), split, ranks)


def evaluate(predictor: Predictor, name: str, split: Split | LazySplit, ranks: Ranks) -> Evaluated:
    if predictor.shape.classification or name not in TEST_SPLITS:
        return Evaluated(split.targets, scores_of(predictor, split, ranks))
    # The user has not asked for intervals, so their caveats go into the report alone.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* intervals ", KernwerkWarning)
        bounded = predictor._with_quantiles([(1 - LEVEL) / 2, (1 + LEVEL) / 2])
        scores, lower, upper = map_inputs(bounded, split, ranks).unbind(1)
    return Evaluated(split.targets, scores, (lower <= split.targets) & (split.targets <= upper))


def metrics_of(predictor: Predictor, splits: dict[str, Evaluated], user_metrics: Metrics) -> dict[str, float]:
    shape = predictor.shape
    metrics: dict[str, float] = {}
    for name, split in splits.items():
        scores = split.scores
        if shape.classification:
            values = {
                "accuracy": (predictor._logits(scores).argmax(1) == split.targets).double().mean().item()
            }
        else:
            values = _regression(scores, split.targets.double(), splits["train"].targets.nanmean(0), shape)
        outputs = predictor._logits(scores) if shape.classification else scores
        targets = split.targets if shape.classification else split.targets.double()
        values |= {
            key: v for key, v in compute_metrics(user_metrics, outputs, targets).items() if math.isfinite(v)
        }
        metrics.update({f"{name}/{key}": value for key, value in {**values, "rows": len(scores)}.items()})
    if "source" not in splits:
        metrics |= {
            k.replace("train/", "source/", 1): v for k, v in metrics.items() if k.startswith("train/")
        }
    metrics["source/held_out"] = int("source" in splits)
    return metrics


def _regression(predictions: Tensor, targets: Tensor, train_mean: Tensor, shape: Shape) -> dict[str, float]:
    """Each metric is a mean over the outputs that have any target in this split."""
    residuals = targets - predictions
    mse, bias = residuals.square().nanmean(0), residuals.nanmean(0)
    baseline = (targets - train_mean).square().nanmean(0)
    metrics = {
        "mse": mse.nanmean(),
        "mae": residuals.abs().nanmean(0).nanmean(),
        # Signed biases of several outputs would cancel. Their root mean square keeps mse = bias² + variance.
        "bias": bias[0] if len(bias) == 1 else bias.square().nanmean().sqrt(),
        "residual_variance": (residuals - bias).square().nanmean(0).nanmean(),
        "relative_rmse": (mse / baseline)[baseline > 0].sqrt().mean(),
    }
    if shape.n_outputs > 1:
        metrics.update({f"mse/{name}": value for name, value in zip(shape.outputs, mse, strict=True)})
    # NaN means that there was nothing to measure: the target is missing or constant in this split.
    return {key: value.item() for key, value in metrics.items() if not value.isnan()}
