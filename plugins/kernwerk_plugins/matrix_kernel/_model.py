"""The matrix-kernel model, for block descent and for gradient steps alike."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from kernwerk import Kernel, KernwerkError, Model, Scaler, Shape, Split
from kernwerk.report import Bars, Block, HeatMap, Note
from kernwerk.utils import check_settings
from kernwerk_plugins.matrix_kernel._dictionary.landmarks import choose_landmarks, feature_owners
from kernwerk_plugins.matrix_kernel._dictionary.terms import Scope, Term, is_default, make_terms
from kernwerk_plugins.matrix_kernel._expansion import Expansion, Solution
from kernwerk_plugins.matrix_kernel._export import TraceableExpansion
from kernwerk_plugins.matrix_kernel._grams.stack import unit_scales
from kernwerk_plugins.matrix_kernel._importance import correlation
from kernwerk_plugins.matrix_kernel._solvers.output_step import closed_form
from kernwerk_plugins.matrix_kernel._targets.curves import interpolation

# The features' means and covariances are estimated on a subsample.
_SAMPLE_ROWS = 4096
_MAX_BARS = 20
_CURVE = ("curve_coordinates", "curve_bandwidth", "curve_factor")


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
    ) -> None:
        super().__init__(shape)
        check_settings(MatrixKernelModel, {"rank": rank})
        self.rank, self._on_centroids, self.holds_rows = rank, centroids, not centroids
        names = shape.columns or [f"x{i}" for i in range(shape.n_features)]
        self._is_default, self._target_scaler = is_default(kernels, by, bandwidths), Scaler.identity()
        if by == "auto" and groups is None and len(shape.inputs) > 1:
            by = "input"  # A kernel for each pixel would be slow and say little.
        self.expansion = Expansion(make_terms(list(names), kernels, by, groups, bandwidths))
        for candidate in self.expansion.candidates:
            candidate.on_centroids = centroids
        # Block descent fills those up to the curve's; gradient steps use the rest.
        for name in (
            "kernel_weights",
            "output_kernel",
            *_CURVE,
            "feature_owner",
            "feature_means",
            "feature_variances",
            "feature_scales",
        ):
            self.register_buffer(name, torch.empty(0))
        self.amplitudes, self.mixing = nn.Parameter(torch.empty(0)), nn.Parameter(torch.empty(0))

    def set_scaling(
        self, input_mean: Tensor, input_scale: Tensor, target_mean: Tensor, target_scale: Tensor
    ) -> None:
        self._target_scaler = Scaler(target_mean, target_scale)  # For messages during the fit.

    @torch.no_grad()
    def prepare(self, train: Split) -> None:
        x, terms, outputs = train.inputs.flatten(1), self.expansion.terms, self.shape.n_outputs
        for term in terms:
            term.fit(x)
        choose_landmarks(terms, x, self.rank, self._on_centroids)
        owner = self.feature_owner = feature_owners(terms)
        sample = x[:: math.ceil(len(x) / _SAMPLE_ROWS)]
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
            raise KernwerkError("at needs a fit to curves. Train with solver.output_coordinates=[...].")
        return interpolation(self.curve_coordinates.cpu(), self.curve_bandwidth, self.curve_factor.cpu(), at)

    def for_export(self) -> nn.Module:
        self.add_module("expansion", TraceableExpansion(self.expansion))
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Resize to the stored landmarks, since `prepare` may have found another number on this machine."""
        for name in _CURVE:  # Formats 1 and 2 lack these.
            state_dict.setdefault(prefix + name, torch.empty(0))
        sized = {"feature_owner", "feature_means", "feature_variances", "feature_scales"}
        sized |= {"landmarks", "projection", "coefficients", "intercept"}
        for name, tensor in self.state_dict(prefix=prefix, keep_vars=True).items():
            if name.rpartition(".")[2] in sized and state_dict.get(name, tensor).shape != tensor.shape:
                tensor.data = torch.empty_like(state_dict[name], device=tensor.device)
        super()._load_from_state_dict(state_dict, prefix, *rest)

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
            norms = torch.zeros_like(self.amplitudes).index_add_(
                0, self.feature_owner, loadings.square().sum(1)
            )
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
            f"{len(in_use)} of {len(weights)} kernels have a weight. {shown}Similar kernels can stand in for "
            "each other. The output kernel is shown as a correlation: near ±1, two outputs are the same "
            "function of the inputs. It says nothing of their noise. An output that the inputs do not "
            "explain has 0."
        )
        return [
            Note(note),
            *([Bars("Kernel weights", "weight", dict(in_use[:_MAX_BARS]))] if in_use else []),
            HeatMap(
                "Output kernel",
                labels,
                labels,
                correlation(output_kernel.double(), self._has_signal).tolist(),
            ),
        ]


def _decorrelate(term: Term, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rotate a term's features to their principal axes. Return their means and variances, and its scale."""
    features = term.features(x)
    centred = features - features.mean(0)
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(x))
    term.projection = term.projection @ axes
    scale = unit_scales(variances.sum(), features.square().sum() / len(x))
    return features.mean(0) @ axes, variances.clamp_min(0), scale
