"""The matrix kernel in a run: its `Model`, and block descent as a `Solver`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from kernwerk import (
    Dependence,
    Kernel,
    KernwerkError,
    Loss,
    Model,
    Problem,
    Scaler,
    Shape,
    Solver,
    Split,
    Step,
)
from kernwerk.report import Bars, Block, HeatMap, Lines, Note
from kernwerk.utils import check_settings
from kernwerk_plugins.matrix_kernel._blocks import closed_form
from kernwerk_plugins.matrix_kernel._dictionary import (
    WHOLE,
    Scope,
    Term,
    choose_landmarks,
    default_scopes,
    feature_owners,
    is_default,
    make_terms,
)
from kernwerk_plugins.matrix_kernel._expansion import (
    Expansion,
    Solution,
    column_importances,
    correlation,
    subsample,
)
from kernwerk_plugins.matrix_kernel._grams import Shard, unit_scales
from kernwerk_plugins.matrix_kernel._problem import FitSettings, TrainingData, thin
from kernwerk_plugins.matrix_kernel._selection import block_folds
from kernwerk_plugins.matrix_kernel._targets import interpolation
from kernwerk_plugins.matrix_kernel._transforms import (
    TransformedExpansion,
    Transforms,
    TransformsSetting,
    make_learner,
)

# The features' means and covariances are estimated on a subsample.
_SAMPLE_ROWS = 4096
# What a report shows at most.
_MAX_BARS, _MAX_COLUMNS = 20, 20
# cv="groups" cuts a single group into so many blocks of consecutive rows.
_BLOCKS_OF_ONE_GROUP = 4

# The buffers that only block descent on curves fills, and those that only gradient steps use.
_CURVE = ("curve_coordinates", "curve_bandwidth", "curve_factor")
_FEATURES = ("feature_owner", "feature_means", "feature_variances", "feature_scales")


class MatrixKernelModel(Model):
    """A sum of kernel expansions, whose kernel weights and output kernel are learned.

    It flattens each sample, and maps (n, ...) inputs to (n, outputs). `BlockDescent` is its usual solver.
    Under gradient steps it is f(x) = Σ aⱼ·φⱼ(x)·Wⱼ·A + b on Nyström features φⱼ. Weight decay on the three
    factors then favours few kernels and related outputs, as block descent's penalty does.

    Args:
        shape: The data's shape.
        kernels: The kernels, or None for a default dictionary of linear and RBF kernels.
        by: What each kernel is applied to: one or several of "input", "column" and "group". "auto" applies
            given kernels to each group, or without groups to the whole input. The default dictionary gets the
            whole input, and also each group or else each column.
        groups: Named groups of columns, each a list of names, positions or patterns such as `"v0_*"`.
        bandwidths: Multiples of each kernel's own bandwidth. Each gives a base kernel.
        rank: The maximum number of Nyström features for each kernel. By default 512, and 4,096 in all.
        centroids: Centre the kernels on means of five or more neighbouring rows, so that the model holds no
            training row. It then takes the low-rank route.
        transforms: "shift" to learn an offset of the inputs for each output, or a function for each output
            that maps the (rows, columns) NumPy array of inputs, in their own units, to one of that shape.
            Output i is then fitted at Tᵢx. It needs block descent.

    Attributes:
        kernel_weights: (kernels,), after block descent. `structure` gives them after any solver.
        output_kernel: (outputs, outputs), after block descent.
    """

    has_linear_terms = True

    kernel_weights: Tensor
    output_kernel: Tensor
    curve_coordinates: Tensor
    curve_bandwidth: Tensor
    curve_factor: Tensor
    feature_owner: Tensor
    feature_means: Tensor
    feature_variances: Tensor
    feature_scales: Tensor
    holds_rows = True
    #: (outputs,), which block descent sets for the report.
    _has_signal: Tensor | None = None

    def __init__(
        self,
        shape: Shape,
        kernels: Sequence[Kernel] | None = None,
        by: Literal["auto"] | Scope | Sequence[Scope] = "auto",
        groups: Mapping[str, int | str | Sequence[int | str]] | None = None,
        bandwidths: Sequence[float] | None = None,
        rank: PositiveInt | None = None,
        centroids: bool = False,
        transforms: TransformsSetting | None = None,
    ) -> None:
        super().__init__(shape)
        check_settings(MatrixKernelModel, {"rank": rank})
        self.rank, self._on_centroids, self.holds_rows = rank, centroids, not centroids
        self._column_names = list(shape.columns or (f"x{i}" for i in range(shape.n_features)))
        self._is_default, self._target_scaler = is_default(kernels, by, bandwidths), Scaler.identity()
        if by == "auto" and groups is None and len(shape.inputs) > 1:
            by = "input"  # A kernel for each pixel would be slow and say little.
        self.by = default_scopes(kernels is not None, bool(groups), shape.n_features) if by == "auto" else by
        names, dictionary = self._column_names, (kernels, by, groups, bandwidths)
        self.expansion = (
            Expansion(make_terms(names, *dictionary))
            if transforms is None
            else TransformedExpansion(Transforms(transforms, names, shape.n_outputs), names, *dictionary)
        )
        for candidate in self.expansion.candidates:
            candidate.on_centroids = centroids
        for name in ("kernel_weights", "output_kernel", *_CURVE, *_FEATURES):
            self.register_buffer(name, torch.empty(0))
        self.amplitudes, self.mixing = nn.Parameter(torch.empty(0)), nn.Parameter(torch.empty(0))

    def set_scaling(
        self, input_mean: Tensor, input_scale: Tensor, target_mean: Tensor, target_scale: Tensor
    ) -> None:
        self._target_scaler = Scaler(target_mean, target_scale)  # For messages during the fit.
        if isinstance(self.expansion, TransformedExpansion):
            parts = (each.expand(self.shape.inputs).flatten() for each in (input_mean, input_scale))
            self.expansion.transforms.set_scaling(Scaler(*parts))

    @torch.no_grad()
    def prepare(self, train: Split) -> None:
        if isinstance(self.expansion, TransformedExpansion):
            raise KernwerkError("Gradient steps cannot fit model.transforms. Use solver=block_descent.")
        x, terms, outputs = train.inputs.flatten(1), self.expansion.terms, self.shape.n_outputs
        for term in terms:
            term.fit(x)
        choose_landmarks(terms, x, self.rank, self._on_centroids)
        owner = self.feature_owner = feature_owners(terms)
        sample = thin(x, _SAMPLE_ROWS)
        means, variances, scales = zip(*(_decorrelate(term, sample) for term in terms), strict=True)
        self.feature_means, self.feature_variances = torch.cat(means), torch.cat(variances)
        self.feature_scales = torch.stack(scales)[owner].sqrt()
        zeros = self.feature_means.new_zeros(len(owner), outputs)
        self.expansion.assign(Solution(zeros, train.targets.mean(0), None), x)
        self.amplitudes.data = zeros.new_full((len(terms),), len(terms) ** -0.25)
        self.mixing.data = torch.eye(outputs).to(zeros)

    def forward(self, inputs: Tensor) -> Tensor:
        x = inputs.flatten(1)
        if self.mixing.numel() == 0:
            return self.expansion(x).to(inputs.dtype)
        features = (self.expansion.basis(x) - self.feature_means) * self.feature_scales
        return (features @ self._loadings() + self.expansion.intercept).to(inputs.dtype)

    def interpolation(self, at: Any) -> Tensor:
        if not self.curve_factor.numel():
            raise KernwerkError(
                "at= works only for a model that was fitted to curves. Train with "
                "solver.output_coordinates=[...]."
            )
        return interpolation(self.curve_coordinates.cpu(), self.curve_bandwidth, self.curve_factor.cpu(), at)

    @torch.no_grad()
    def for_export(self) -> nn.Module:
        if self.mixing.numel():  # The factors of gradient steps multiply to plain coefficients.
            coefficients = self.feature_scales[:, None] * self._loadings()
            self.expansion.coefficients.data, self.mixing.data = coefficients, self.mixing.new_empty(0)
            self.expansion.intercept.sub_(self.feature_means @ coefficients)
        self.add_module("expansion", self.expansion.traceable())
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Resize to the stored landmarks, since `prepare` may have found another number on this machine."""
        for name in _CURVE:  # Formats 1 and 2 lack these.
            state_dict.setdefault(prefix + name, torch.empty(0))
        sized = {*_FEATURES, "landmarks", "projection", "coefficients", "intercept"}
        for name, tensor in self.state_dict(prefix=prefix, keep_vars=True).items():
            if name.rpartition(".")[2] in sized and state_dict.get(name, tensor).shape != tensor.shape:
                tensor.data = torch.empty_like(state_dict[name], device=tensor.device)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    @property
    def shifts(self) -> Tensor | None:
        """(outputs, columns) in the columns' own units, as the regressor's `shifts_`; or None without any."""
        is_transformed = isinstance(self.expansion, TransformedExpansion)
        return cast(TransformedExpansion, self.expansion).transforms.raw_shifts() if is_transformed else None

    def _loadings(self) -> Tensor:
        return self.amplitudes[self.feature_owner, None] * self.expansion.coefficients @ self.mixing

    @torch.no_grad()
    def structure(self) -> tuple[dict[str, float], Tensor]:
        """Return what the model has learned about its inputs and outputs.

        After gradient steps, a weight is its component's share of the standard deviation on the training set,
        and the output kernel is the scaled square root of the components' covariance.

        Returns:
            The kernel weights by name, and the (outputs, outputs) output kernel.
        """
        weights, output_kernel = self.kernel_weights, self.output_kernel
        if self.mixing.numel():
            loadings = self._loadings() * (self.feature_variances.sqrt() * self.feature_scales)[:, None]
            squares = loadings.square().sum(1)
            norms = torch.zeros_like(self.amplitudes).index_add_(0, self.feature_owner, squares)
            weights = nn.functional.normalize(norms.sqrt(), p=1, dim=0)
            output_kernel = closed_form(loadings.T @ loadings, self.shape.n_outputs)
        names = [term.name for term in self.expansion.terms]
        return dict(zip(names, weights.tolist(), strict=True)), output_kernel

    def report(self) -> list[Block]:
        weights, output_kernel = self.structure()
        in_use = sorted((pair for pair in weights.items() if pair[1] > 0), key=lambda pair: -pair[1])
        shown = f"The largest {_MAX_BARS} are shown. " if len(in_use) > _MAX_BARS else ""
        labels = [str(output) for output in self.shape.outputs]
        note = (
            f"{len(in_use)} of {len(weights)} kernels have a weight above 0. {shown}Similar kernels can "
            "stand in for each other. The output kernel is shown as a correlation: near ±1, two outputs are "
            "the same function of the inputs. It says nothing of their noise. An output that the inputs do "
            "not explain has 0."
        )
        bars = [Bars("Kernel weights", "weight", dict(in_use[:_MAX_BARS]))] if in_use else []
        correlations = correlation(output_kernel.double(), self._has_signal).tolist()
        blocks: list[Block] = [Note(note), *bars, HeatMap("Output kernel", labels, labels, correlations)]
        if isinstance(self.expansion, TransformedExpansion):
            blocks += self.expansion.transforms.report(labels)
        return blocks


def _decorrelate(term: Term, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rotate a term's features to their principal axes. Return their means and variances, and its scale."""
    features = term.features(x)
    centred = features - features.mean(0)
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(x))
    term.projection = term.projection @ axes
    scale = unit_scales(variances.sum(), features.square().sum() / len(x))
    return features.mean(0) @ axes, variances.clamp_min(0), scale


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
            stores_output_kernel=True,
            target_scaler=model._target_scaler,
            output_names=[str(output) for output in model.shape.outputs],
        )
        self._shard = Shard(problem.ranks, terms, self._x, candidates)
        self._learner = make_learner(self._fit_settings(), self._data, self._shard, model.expansion)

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
        objective, metrics, done, model.kernel_weights, model.output_kernel, *rest = found
        coefficients, intercept, weights, *curves = rest
        model.expansion.assign(Solution(coefficients, intercept, weights), self._shard.x)
        if curves:
            model.curve_coordinates, model.curve_bandwidth, model.curve_factor = curves
        return Step(torch.tensor(objective, dtype=torch.float64), metrics, done)

    def _step(self) -> tuple[Any, ...]:
        """Runs on rank 0. The result is flat, so that its tensors reach each rank's own device."""
        learner = self._learner
        if not learner.history:  # Not in `start`, since a stored state may follow that and saves the work.
            learner.start()
        iterate, basis = learner.step(), learner.targets.curves
        progress = iterate.objective, self._metrics(), learner.converged
        curves = [each.to(self._x.device) for each in basis.extension()] if basis else []
        return *progress, iterate.weights, learner.output_kernel().matrix(), *learner.solution(), *curves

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

    def chosen_settings(self) -> dict[str, Any]:
        return {} if self._shard.ranks.index else self._learner.chosen_settings()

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
            note = f"Cross-validation kept only the {self._learner.part} part of the kernels."
            blocks.insert(0, Note(note))
        if path:
            errors = {"error": ([lam for lam, _ in path], [error for _, error in path])}
            title = f"Choice of the penalty: λ = {self._learner.lam:.3g}"
            blocks.append(Lines(title, "λ", "held-out squared error (standardised)", errors, log_x=True))
        return [*self._report_importances(), *self._report_shares(), *blocks]

    def _report_importances(self) -> list[Block]:
        if len(self._model.shape.inputs) > 1:
            return []
        names, variances = self._model._column_names, self._learner.targets.variances
        columns = [[i] for i in range(len(names))]
        found = column_importances(self._model.expansion, subsample(self._x), columns, variances)
        shown = found.mean(1).argsort(descending=True)[:_MAX_COLUMNS].tolist()
        note = (
            "A column's importance is the share of an output's variance that the model ascribes to it, with "
            "its interactions. Correlated columns share their importance."
        )
        if len(names) > _MAX_COLUMNS:
            note += f" The first {_MAX_COLUMNS} of {len(names):,} are shown."
        rows, outputs = [names[i] for i in shown], self._data.output_names
        return [Note(note), HeatMap("Column importance", rows, outputs, found[shown].tolist())]

    def _report_shares(self) -> list[Block]:
        shares = self._learner.targets.output_shares()
        if shares is None:
            return []
        names = self._model.expansion.member_names
        note = (
            "The prediction is an average of these fits, weighted by their held-out errors. The kernel "
            "weights, the output kernel and the other plots describe only the first fit."
        )
        return [Note(note), HeatMap("Shares", names, self._data.output_names, shares.tolist())]

    def state_dict(self) -> dict[str, Any]:
        return {} if self._shard.ranks.index else self._learner.state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._shard.coordinate(lambda: self._learner.resume(state))
