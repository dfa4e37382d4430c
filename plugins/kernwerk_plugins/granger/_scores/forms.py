"""For each effect, the form that predicts it best: additive, joint, or its own past alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kernwerk import Kernel, KernwerkError
from kernwerk_plugins.granger._data.design import Design
from kernwerk_plugins.granger._messages import Messages
from kernwerk_plugins.granger._scores.additive import edge_nearness, edge_sizes
from kernwerk_plugins.granger._scores.joint import JointSettings, fit_joint
from kernwerk_plugins.granger._scores.selection import (
    TunedModel,
    fit_all_rows,
    persistence_errors,
    tune_with_sharing,
)


@dataclass
class SparseModel:
    """Of all effects, on the CPU."""

    tuned: TunedModel
    forms: list[str]
    #: (causes, effects), as from `edge_sizes` and `edge_nearness`.
    sizes: Tensor
    nearness: Tensor
    #: (rows, effects), held out.
    errors: Tensor
    #: (rows, outputs)
    residuals: Tensor
    output_kernels: Tensor
    joint_settings: JointSettings | None = None


def fit_additive(design: Design, learn_outputs: bool, name: str) -> SparseModel:
    tuned = tune_with_sharing(design, learn_outputs)
    solution, residuals = fit_all_rows(tuned, learn_outputs)
    return SparseModel(
        tuned,
        [name] * design.nodes,
        edge_sizes(solution, design)[0].cpu(),
        edge_nearness(solution, design)[0].cpu(),
        tuned.errors.cpu().clone(),
        design.gather(residuals).cpu(),
        torch.block_diag(*design.ranks.collect(solution.output_kernels[0].cpu())),
    )


def try_joint(
    model: SparseModel,
    kernels: Sequence[Kernel],
    effects: list[int],
    is_forced: bool,
    progress: Callable[[str], None],
    messages: Messages,
) -> list[int]:
    """Give these effects the joint form where it predicts better. Return those that got it."""
    design = model.tuned.design
    try:
        fits, settings = fit_joint(design, kernels, effects, progress)
    except KernwerkError as error:
        messages.warn(f"The joint form was left out. {error}")
        return []
    winners = design.ranks.on_first(
        lambda: [i for i in effects if is_forced or fits[i].errors.mean() < model.errors[:, i].mean()]
    )
    for i in winners:
        model.forms[i], model.errors[:, i], model.sizes[:, i] = "joint", fits[i].errors, fits[i].scores
        model.residuals[:, design.effect.cpu() == i], model.joint_settings = fits[i].residuals, settings
    return winners


def fall_back(model: SparseModel, own_past: Tensor) -> None:
    """A model that does worse than "same as last time" gives way to the node's own past."""
    unchanged = persistence_errors(model.tuned.design).cpu()
    for i in (model.errors.mean(0) > unchanged.mean(0) + 1e-12).nonzero()[:, 0].tolist():
        model.forms[i], model.errors[:, i] = "own past", own_past[:, i]
