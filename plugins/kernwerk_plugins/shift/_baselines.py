"""The baselines that HSIC is compared with: anchor regression and gradient boosting.

Boosting is scikit-learn's. Its trees are kept as tensors, so that a checkpoint holds no pickle.
"""

import math
from copy import copy, deepcopy
from dataclasses import replace
from typing import Annotated, Any, cast

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from kernwerk import MIN_STORED_ROWS, KernwerkError, Loss, Model, Shape, Solver, Split, Step
from kernwerk.utils import Positive, permutation, validate_settings
from kernwerk_plugins.solvers import LeastSquares

# Early stopping holds out a tenth of the samples. These leave it 50, and one of each class.
_ROWS_TO_STOP_EARLY, _MIN_ROWS_PER_CLASS = 500, 10
# A tenth of a few blocks would be a single one.
_STOPPING_FOLDS = 6
# scikit-learn's default.
_TREES_WITHOUT_STOPPING = 100
# A probability of about 1e-13, which keeps the cross-entropy finite.
_LOGIT_OF_AN_ABSENT_CLASS = -30.0
# A small subsample, to verify the copied trees and to report the loss.
_CHECKED_ROWS = 256

# Of the cross-validation that gives a baseline's intervals.
_FOLDS = 5
# With this many residuals, the coverage of a 90% interval has a standard error below 0.01.
_ENOUGH_ROWS = 1000
# Bounds the memory of a forward pass through many trees.
_CHUNK_ROWS = 256
# The steps down the trees before the paths that have ended are set aside, which costs about one step.
_STEPS_TOGETHER = 4


class AnchorRegression(LeastSquares):
    """Anchor regression (Rothenhäusler et al. 2021), with the samples' groups as the anchor.

    With residuals R and the projection P on the group indicators, it minimises |(I − P)R|² + γ|PR|² + α|W|².

    Args:
        gamma: The weight γ of the groups' mean residuals. 1 is least squares, 0 fits only the variation
            within groups, and a large value forces every group's mean residual towards 0.
        alpha: The ridge penalty α.
        validation_fraction: The fraction of the training samples that is held out for validation.
    """

    needs_groups = True

    @validate_settings
    def __init__(
        self,
        gamma: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 4.0,
        alpha: float = 0.0,
        validation_fraction: float = 0.0,
    ) -> None:
        super().__init__(alpha, validation_fraction)
        self.gamma = gamma

    @torch.no_grad()
    def step(self, batch: Split) -> Step:
        assert batch.groups is not None, "the framework refuses data without groups"
        x, y = (
            _anchor_transform(v, batch.groups, self.gamma) for v in (batch.inputs.flatten(1), batch.targets)
        )
        return replace(super().step(Split(x, y, batch.groups)), objective=self.problem.objective(batch))

    def held_out_residuals(self) -> tuple[Tensor, Tensor]:
        return _cross_validated_residuals(self)


def _anchor_transform(values: Tensor, groups: Tensor, gamma: float) -> Tensor:
    """Move each group's mean to √γ times its distance from the overall mean."""
    counts = groups.bincount().clamp_min(1)[:, None]
    means = values.new_zeros(len(counts), values.shape[1]).index_add_(0, groups, values) / counts
    return values + (math.sqrt(gamma) - 1) * (means[groups] - values.mean(0))


class Trees(Model):
    """A sum of decision trees, as solver=boosting makes them.

    It maps (n, ...) inputs to (n, outputs). Its buffers are empty until `Boosting` fills them.

    Attributes:
        columns: (nodes,), the input column that each node tests.
        thresholds: (nodes,), the value above which a sample goes to the right child.
        children_of: (nodes, 2), the left and right child. A leaf is its own child.
        values: (nodes,), each leaf's value.
        roots: (trees,), each tree's first node.
        outputs: (trees,), the output that each tree adds to.
        baseline: (outputs,), the prediction before any tree.
    """

    columns: Tensor
    thresholds: Tensor
    children_of: Tensor
    values: Tensor
    roots: Tensor
    outputs: Tensor
    baseline: Tensor
    _depth: int | None = None

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        for name in ("columns", "thresholds", "children_of", "values", "roots", "outputs", "baseline"):
            self.register_buffer(name, torch.empty(0))

    def prepare(self, train: Split) -> None:
        raise KernwerkError("Trees cannot be fitted by gradient steps. Use solver=boosting.")

    def forward(self, inputs: Tensor) -> Tensor:
        x, shape = inputs.flatten(1).double(), (inputs.shape[0], len(self.roots))
        # For each row and tree: where the row begins among the cells, and the node that it has reached.
        starts = (torch.arange(shape[0], device=x.device)[:, None] * x.shape[1]).expand(shape).flatten()
        leaves = self._follow(x.flatten(), starts, self.roots.expand(shape).flatten())
        values = self.values.index_select(0, leaves).view(shape)
        return self.baseline.repeat(shape[0], 1).index_add_(1, self.outputs, values).to(inputs.dtype)

    def _follow(self, cells: Tensor, starts: Tensor, nodes: Tensor) -> Tensor:
        for _ in range(_STEPS_TOGETHER if self._depth is None else self._depth):
            tested = cells.index_select(0, starts + self.columns.index_select(0, nodes))
            is_right = tested > self.thresholds.index_select(0, nodes)
            nodes = self.children_of.flatten().index_select(0, nodes.add(nodes).add_(is_right))
        if self._depth is not None:
            return nodes
        # Most paths are far shorter than the longest. A leaf is its own child.
        unfinished = (self.children_of[:, 0].index_select(0, nodes) != nodes).nonzero()[:, 0]
        if len(unfinished):
            rest = (each.index_select(0, unfinished) for each in (starts, nodes))
            nodes.index_copy_(0, unfinished, self._follow(cells, *rest))
        return nodes

    def for_export(self) -> nn.Module:
        # A trace cannot stop on a tensor's value, so it always takes as many steps as the deepest tree.
        self._depth, nodes = 0, self.roots
        while len(nodes := nodes[self.children_of[nodes, 0] != nodes]):
            self._depth, nodes = self._depth + 1, self.children_of[nodes].flatten()
        return self


class Boosting(Solver):
    """scikit-learn's histogram gradient boosting, for model=trees.

    It minimises the squared error, or for classes the cross-entropy.

    Args:
        leaves: The maximum number of leaves in a tree.
        lr: The learning rate, which shrinks each tree.
        trees: The maximum number of boosting rounds. From 500 samples on, and 10 in each class, boosting
            stops early on a held-out tenth, or a sixth of the blocks. With fewer, it makes at most 100
            rounds.
        validation_fraction: The fraction of the training samples that is held out for validation, apart from
            that tenth.
    """

    default_loss = "mse"
    takes_weights = True

    @validate_settings
    def __init__(
        self,
        leaves: Annotated[int, Field(ge=2)] = 31,
        lr: Positive = 0.1,
        trees: PositiveInt = 300,
        validation_fraction: float = 0.0,
    ) -> None:
        self.leaves, self.lr, self.trees, self.validation_fraction = leaves, lr, trees, validation_fraction

    def objection(self, model: type[Model], loss: Loss) -> str | None:
        if not issubclass(model, Trees):
            return "it fits trees only"
        usual = loss.is_squared_error or (loss.needs_classes and not loss.spans_batch)
        return None if usual else "it minimises the squared error or the cross-entropy only"

    def epochs(self, steps_per_epoch: int) -> int:
        return 1

    def step(self, batch: Split) -> Step:
        model = cast(Trees, self.problem.model)
        x, y = batch.inputs.flatten(1).double().cpu().numpy(), batch.targets.double().cpu().numpy()
        baseline, trees = np.zeros(y.shape[1]), list[tuple[np.ndarray, int]]()
        weights = None if batch.weights is None else batch.weights.cpu().numpy()
        # The rows that stop it early, where random ones would depend on the training rows.
        stop_on = None if batch.blocks is None else (batch.folds(_STOPPING_FOLDS) == 1).cpu().numpy()
        if model.shape.classification:
            present, counts = np.unique(y.argmax(1), return_counts=True)
            baseline[np.setdiff1d(range(y.shape[1]), present)] = _LOGIT_OF_AN_ABSENT_CLASS
            # Two classes share one logit, which belongs to the second.
            outputs = present[1:] if len(present) <= 2 else present
            if not len(outputs):
                raise KernwerkError(
                    "The training rows have one class only, so there is nothing to tell apart."
                )
            parts = [(self._fit_booster(x, y.argmax(1), weights, stop_on, counts.min()), outputs)]
        else:
            parts = [
                (self._fit_booster(x, values, weights, stop_on, None), np.array([index]))
                for index, values in enumerate(y.T)
            ]
        for booster, outputs in parts:
            baseline[outputs] = booster._baseline_prediction.ravel()
            trees += [(t.nodes, o) for row in booster._predictors for t, o in zip(row, outputs, strict=True)]
        _copy_trees(model, trees, baseline, batch.inputs.device)
        # The trees were read from attributes that scikit-learn does not promise to keep.
        ours = model(batch.inputs[:_CHECKED_ROWS].double()).cpu().numpy()
        for booster, outputs in parts:
            theirs = getattr(booster, "decision_function", booster.predict)(x[:_CHECKED_ROWS])
            if not np.allclose(ours[:, outputs].ravel(), theirs.ravel()):
                raise KernwerkError("This scikit-learn keeps its trees in a new way. Install version 1.9.")
        return Step(self.problem.objective(batch[:: math.ceil(len(batch) / _CHECKED_ROWS)]), done=True)

    def held_out_residuals(self) -> tuple[Tensor, Tensor]:
        return _cross_validated_residuals(self)

    def _fit_booster(
        self,
        x: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray | None,
        stop_on: np.ndarray | None,
        rarest_class: int | None,
    ) -> Any:
        from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

        stops = len(x) >= _ROWS_TO_STOP_EARLY and (
            rarest_class is None or rarest_class >= _MIN_ROWS_PER_CLASS
        )
        kind = HistGradientBoostingRegressor if rarest_class is None else HistGradientBoostingClassifier
        booster = kind(
            learning_rate=self.lr,
            max_iter=self.trees if stops else min(self.trees, _TREES_WITHOUT_STOPPING),
            max_leaf_nodes=self.leaves,
            # A smaller leaf would give away the inputs and the target of its rows.
            min_samples_leaf=min(20, max(MIN_STORED_ROWS, len(x) // 10)),
            early_stopping=bool(stops),
            random_state=self.problem.seed,
        )
        if not stops or stop_on is None or not stop_on.any():
            return booster.fit(x, y, sample_weight=weights)
        if rarest_class is not None:  # A class that only these rows have must stay in training.
            stop_on = stop_on & np.isin(y, y[~stop_on])
        kept, held = (None if weights is None else weights[rows] for rows in (~stop_on, stop_on))
        validation = {"X_val": x[stop_on], "y_val": y[stop_on], "sample_weight_val": held}
        return booster.fit(x[~stop_on], y[~stop_on], sample_weight=kept, **validation)


def _copy_trees(
    model: Trees, trees: list[tuple[np.ndarray, int]], baseline: np.ndarray, device: torch.device
) -> None:
    sizes = [len(nodes) for nodes, _ in trees]
    roots, nodes = np.cumsum([0, *sizes[:-1]]), np.concatenate([nodes for nodes, _ in trees])
    children = np.c_[nodes["left"], nodes["right"]].astype(int) + np.repeat(roots, sizes)[:, None]
    arrays = {
        "columns": nodes["feature_idx"].astype(int),
        "thresholds": nodes["num_threshold"],
        "children_of": np.where(nodes["is_leaf"][:, None], np.arange(len(nodes))[:, None], children),
        "values": nodes["value"],
        "roots": roots,
        "outputs": np.array([output for _, output in trees]),
        "baseline": baseline,
    }
    for name, array in arrays.items():
        setattr(model, name, torch.tensor(array.copy(), device=device))


@torch.no_grad()
def _cross_validated_residuals(solver: Solver) -> tuple[Tensor, Tensor]:
    """Refit copies of the solver and its model without each random fold in turn, until there are enough."""
    problem, count = solver.problem, len(solver.problem.train)
    held_out, size = permutation(count, problem.seed)[:_ENOUGH_ROWS], math.ceil(count / _FOLDS)
    residuals = []
    for fold in held_out.split(size):
        rest = problem.train[torch.ones(count, dtype=torch.bool).index_fill_(0, fold, False)]
        clone, model, rows = copy(solver), deepcopy(problem.model), problem.train[fold]
        clone.start(replace(problem, model=model, train=rest))
        clone.step(rest)
        residuals.append(rows.targets - torch.cat([model(part) for part in rows.inputs.split(_CHUNK_ROWS)]))
    return held_out, torch.cat(residuals)
