"""The matrix-kernel learner as a `Solver`."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from kernwerk import Dependence, Loss, Model, Problem, Solver, Split, Step
from kernwerk.report import Block, HeatMap, Lines, Note
from kernwerk_plugins.matrix_kernel._averaging.average import CANDIDATE_NAMES
from kernwerk_plugins.matrix_kernel._dictionary.terms import WHOLE
from kernwerk_plugins.matrix_kernel._expansion import Solution
from kernwerk_plugins.matrix_kernel._grams.shard import Shard
from kernwerk_plugins.matrix_kernel._importance import column_importances, subsample
from kernwerk_plugins.matrix_kernel._learner import Learner
from kernwerk_plugins.matrix_kernel._model import MatrixKernelModel
from kernwerk_plugins.matrix_kernel._selection.folds import block_folds
from kernwerk_plugins.matrix_kernel._settings import FitSettings
from kernwerk_plugins.matrix_kernel._training_data import TrainingData

_MAX_COLUMNS = 20
_BLOCKS_OF_ONE_GROUP = 4


@dataclass(kw_only=True, eq=False, repr=False)
class BlockDescent(FitSettings, Solver):
    """Block descent on a matrix kernel's coefficients, kernel weights and output kernel.

    It fits a `MatrixKernelModel` to the objective of `MatrixKernelRegressor`, with coefficients C, kernel
    weights η and output kernel L. Each step is one outer iteration, and the first also chooses λ.

    It has the regressor's settings from `lam` to `output_coordinates`. The others belong to the model.

    Args:
        cv: As for the regressor, or "groups". That holds out the data's groups, or if there is only one,
            blocks of consecutive rows.
        validation_fraction: The fraction of the training samples that is held out for validation.
    """

    default_loss = "mse"
    masks_missing_targets = takes_weights = holds_out_blocks = True

    validation_fraction: float = 0.0

    def __post_init__(self) -> None:
        self.needs_groups = self.holds_out_groups = isinstance(self.cv, str) and self.cv == "groups"
        self.has_own_folds = self.cv is not None
        self.scales_targets_together = self.output_coordinates is not None
        self._fit_settings()

    def _fit_settings(self) -> FitSettings:
        return self._validate_settings(cv=None if self.holds_out_groups else self.cv)

    def objection(self, model: type[Model], loss: Loss) -> str | None:
        if not issubclass(model, MatrixKernelModel):
            return "it fits matrix kernels only"
        return None if loss.is_squared_error else "it minimises the squared error only"

    def epochs(self, steps_per_epoch: int) -> int:
        return self.max_iter

    def start(self, problem: Problem) -> None:
        super().start(problem)
        model = self._model = cast(MatrixKernelModel, problem.model)
        self._x, y = problem.train.inputs.flatten(1), problem.train.targets
        labels = y.argmax(1).cpu().numpy() if model.shape.classification else None
        terms, candidates = model.expansion.terms, model.expansion.candidates
        blocks = problem.train.blocks
        self._data = TrainingData(
            terms=terms,
            x=self._x,
            y=y,
            standardize=True,
            rank=model.rank,
            seed=problem.seed,
            labels=labels,
            cv_groups=self._groups_to_hold_out(problem.train),
            dependence=None if blocks is None or self.has_own_folds else Dependence("groups", blocks),
            weights=problem.train.weights,
            candidates=candidates,
            is_default=model._is_default,
            on_centroids=model._on_centroids,
            target_scaler=model._target_scaler,
            output_names=[*map(str, model.shape.outputs)],
        )
        self._shard = Shard(problem.ranks, terms, self._x, candidates)
        self._learner = Learner(self._fit_settings(), self._data, self._shard)

    def _groups_to_hold_out(self, train: Split) -> Any:
        if not self.holds_out_groups:
            return block_folds(train) if self.cv is None else None
        assert train.groups is not None, "the framework refuses data without groups"
        if len(train.groups.unique()) > 1:
            return train.groups.cpu().numpy()
        return (torch.arange(len(train)) * _BLOCKS_OF_ONE_GROUP // len(train)).numpy()

    def step(self, batch: Split) -> Step:
        model = self._model
        with torch.autocast(self._x.device.type, enabled=False):  # `dtype` alone sets the precision.
            found = self._shard.coordinate(self._step)
        objective, metrics, done, model.kernel_weights, model.output_kernel, *parts = found
        solution, curves = parts[: len(Solution._fields)], parts[len(Solution._fields) :]
        if curves:
            model.curve_coordinates, model.curve_bandwidth, model.curve_factor = curves
        model.expansion.assign(Solution(*solution), self._x)
        return Step(torch.tensor(objective, dtype=torch.float64), metrics, done)

    def _step(self) -> tuple[Any, ...]:
        """Runs on rank 0. The result is flat, so that its tensors reach each rank's own device."""
        learner = self._learner
        if not learner.history:  # Not in `start`, since a stored state may follow that and saves the work.
            learner.start()
        iterate = learner.step()
        structure = iterate.weights, learner.output_kernel()
        curves = learner.targets.curves
        parts = (
            *learner.solution(),
            *(each.to(self._x.device) for each in (curves.extension() if curves else ())),
        )
        return iterate.objective, self._metrics(), learner.converged, *structure, *parts

    def finish(self) -> dict[str, float]:
        return dict(self._shard.coordinate(lambda: [self._final_metrics()])[0])

    def _final_metrics(self) -> dict[str, float]:
        learner = self._learner
        learner.warn_unless_converged()
        model, sample = self._model, subsample(self._x)
        model._has_signal = learner.find_outputs_with_signal(lambda: model(sample))
        return {
            **self._metrics(),
            "objective": learner.iterate.objective,
            "converged": int(learner.converged),
            "low_rank": int(learner.route.name == "low_rank"),
        }

    def held_out_residuals(self) -> tuple[Tensor, Tensor] | None:
        return self._learner.held_out

    def _metrics(self) -> dict[str, float]:
        iterate = self._learner.iterate
        gaps = {f"gap/{name}": value for name, value in iterate.gaps.items()}
        return {"lam": self._learner.lam, "kernels_in_use": int(iterate.weights.count_nonzero()), **gaps}

    def report(self) -> list[Block]:
        if self._shard.ranks.index:
            return []
        history, path = self._learner.history, self._learner.path
        seconds = [step["seconds"] for step in history]
        objective = {"objective": (seconds, [step["objective"] for step in history])}
        gaps = {
            name.replace("_", " "): (seconds, [max(step[f"gap/{name}"], 1e-8) for step in history])
            for name in self._learner.iterate.gaps
        }
        blocks: list[Block] = [
            Lines("Objective over time", "seconds", "objective", objective),
            Lines("Duality gaps", "seconds", "relative gap", gaps, log_y=True),
        ]
        if self._learner.part != WHOLE:
            blocks.insert(
                0, Note(f"Cross-validation kept only the {self._learner.part} part of the dictionary.")
            )
        if path:
            errors = {"error": ([lam for lam, _ in path], [error for _, error in path])}
            title = f"Choice of the penalty: λ = {self._learner.lam:.3g}"
            blocks.append(Lines(title, "λ", "held-out squared error (standardised)", errors, log_x=True))
        return [*self._report_importances(), *self._report_shares(), *blocks]

    def _report_importances(self) -> list[Block]:
        shape = self._model.shape
        if len(shape.inputs) > 1:
            return []
        names, outputs = shape.columns or [f"x{i}" for i in range(shape.n_features)], self._data.output_names
        found = column_importances(
            self._model.expansion,
            subsample(self._x),
            [[i] for i in range(len(names))],
            self._learner.targets.variances,
        )
        shown = found.mean(1).argsort(descending=True)[:_MAX_COLUMNS].tolist()
        note = (
            "A column's importance is the share of an output's variance in which it takes part, by the "
            "model. Columns that repeat each other share it."
        )
        if len(names) > _MAX_COLUMNS:
            note += f" The first {_MAX_COLUMNS} of {len(names):,} are shown."
        return [
            Note(note),
            HeatMap("Column importance", [names[i] for i in shown], outputs, found[shown].tolist()),
        ]

    def _report_shares(self) -> list[Block]:
        shares = self._learner.targets.output_shares()
        if shares is None:
            return []
        note = (
            "The prediction is an average of four fits, by their held-out errors. The kernel weights, the "
            "output kernel and the plots below are those of block descent."
        )
        return [Note(note), HeatMap("Shares", CANDIDATE_NAMES, self._data.output_names, shares.tolist())]

    def state_dict(self) -> dict[str, Any]:
        return {} if self._shard.ranks.index else self._learner.state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._shard.coordinate(lambda: self._learner.resume(state))
