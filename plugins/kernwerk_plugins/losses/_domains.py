"""Losses for domain generalisation: a base loss, plus a penalty on how the domains of a batch differ."""

from typing import Annotated

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor
from torch.nn import functional

from kernwerk import Kernel, KernwerkError, Loss, align
from kernwerk.utils import is_one_hot, validate_settings, warn
from kernwerk_plugins.kernels import RBF

_Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
#: Learned features change their scale throughout training, so their bandwidth follows them.
FEATURE_MOMENTUM = 0.1
#: The annotation of a loss's setting for the kernel on learned features.
FeatureKernel = Annotated[Kernel | None, {"_name_": "rbf", "momentum": FEATURE_MOMENTUM}]
# So many training batches in a row without a penalty are no accident.
_IDLE_BATCHES = 20


def kernel_on_features(given: Kernel | None) -> Kernel:
    """The kernel of a penalty on learned features: the given one, or an RBF whose bandwidth follows them."""
    if isinstance(given, Kernel) and any(parameter.requires_grad for parameter in given.parameters()):
        raise KernwerkError(
            "A learnable feature_kernel would minimise the penalty by ignoring the features. Leave learnable "
            "out."
        )
    return RBF(momentum=FEATURE_MOMENTUM) if given is None else given


class DefaultLoss(Loss):
    """Cross-entropy for classes, and otherwise the squared error. The first targets fix the choice.

    It is the `base` of a loss that is given none. Targets count as classes if they are labels or one-hot.
    In a multi-label task it is binary cross-entropy.
    """

    decided: Tensor
    has_classes: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("decided", torch.tensor(False))
        self.register_buffer("has_classes", torch.tensor(False))

    @property
    def needs_classes(self) -> bool:  # type: ignore[override]
        """Whether it has chosen cross-entropy."""
        return bool(self.has_classes) and not self.multilabel

    @property
    def needs_labels(self) -> bool:  # type: ignore[override]
        """Whether the task has made it binary cross-entropy."""
        return self.multilabel

    def forward(self, prediction: Tensor, target: Tensor, inputs: Tensor | None = None) -> Tensor:
        if self.multilabel:
            return functional.binary_cross_entropy_with_logits(*align(prediction, target))
        self.fit(prediction, target, inputs)
        loss = functional.cross_entropy if self.has_classes else functional.mse_loss
        return loss(*align(prediction, target))

    def fit(self, prediction: Tensor, target: Tensor, inputs: Tensor | None = None) -> None:
        if not self.decided:
            self.has_classes.fill_(is_one_hot(align(prediction, target)[1]))
            self.decided.fill_(True)


class _DomainLoss(Loss):
    """A base loss plus weight × a penalty, in which the domains with two rows or more count alike."""

    spans_batch = True
    needs_groups = True
    # The prediction error is lowest before the penalty takes effect, so it would stop training too early.
    monitored = "validation_loss"

    def __init__(self, base: Loss | None, weight: float) -> None:
        super().__init__()
        base = DefaultLoss() if base is None else base
        if base.spans_batch or base.needs_groups or base.needs_features:
            raise KernwerkError("base must be a mean over rows, such as mse, mae or cross_entropy.")
        self.base, self.weight, self._idle_batches = base, weight, 0

    def forward(
        self,
        prediction: Tensor,
        target: Tensor,
        inputs: Tensor,
        groups: Tensor | None = None,
        features: Tensor | None = None,
    ) -> Tensor:
        if groups is None or groups.shape != (len(prediction),) or groups.is_floating_point():
            raise KernwerkError(
                f"{type(self).__name__} needs each row's domain as a whole number, in groups=. For a "
                "continuous attribute, use loss=group_hsic."
            )
        value = self.record("base", self.base(prediction, target, inputs))
        if not self.weight:
            return value
        labels, sizes = groups.unique(return_counts=True)
        members = groups == labels[sizes > 1, None]
        self._warn_if_idle(len(members) < 2)
        prediction, target = align(prediction, target)
        if len(members) < 2:
            return self._combine(value, prediction.new_zeros(()))
        # A penalty is a small difference of large sums, of which half precision leaves nothing.
        with torch.autocast(prediction.device.type, enabled=False):
            penalty = self._penalty(members, prediction, target, inputs, features)
            return self._combine(value, self.record("penalty", penalty))

    def fit(self, prediction: Tensor, target: Tensor, inputs: Tensor, features: Tensor | None = None) -> None:
        self.base.fit(prediction, target, inputs)

    def _penalty(
        self, members: Tensor, prediction: Tensor, target: Tensor, inputs: Tensor, features: Tensor | None
    ) -> Tensor:
        """`members` is (domains, n), and true for each domain's rows."""
        raise NotImplementedError

    def _combine(self, value: Tensor, penalty: Tensor) -> Tensor:
        return value + self.weight * penalty

    @property
    def _is_stepping(self) -> bool:
        return self.training and torch.is_grad_enabled()

    def _warn_if_idle(self, is_idle: bool) -> None:
        if self._is_stepping and self._idle_batches < _IDLE_BATCHES:
            self._idle_batches = self._idle_batches + 1 if is_idle else 0
            if self._idle_batches == _IDLE_BATCHES:
                warn(
                    f"{type(self).__name__} had no penalty in {_IDLE_BATCHES} batches in a row, as none had "
                    "two domains with two rows each. Use fewer domains, or larger and shuffled batches."
                )


class _FeatureLoss(_DomainLoss):
    """The penalty is a squared distance between two domains' features, averaged over the pairs of domains."""

    needs_features = True

    def _penalty(
        self, members: Tensor, prediction: Tensor, target: Tensor, inputs: Tensor, features: Tensor | None
    ) -> Tensor:
        if features is None or len(features) != len(prediction):
            raise KernwerkError(f"{type(self).__name__} needs a row of features for each row, as features=.")
        if self._is_stepping and prediction.requires_grad and not features.requires_grad:
            raise KernwerkError(
                f"{type(self).__name__} cannot act, because no trained layer comes before the features. Use "
                "a network such as model=mlp, and neither freeze nor detach its features."
            )
        features = features.reshape(len(features), -1).to(prediction)
        products, count = self._products(members.to(features), features), len(members)
        return 2 * (count * products.trace() - products.sum()) / (count * (count - 1))

    def _products(self, members: Tensor, features: Tensor) -> Tensor:
        """(domains, domains): the inner products of what stands for each domain."""
        raise NotImplementedError


class CORAL(_FeatureLoss):
    """Another loss, plus weight × the distance between the domains' covariances of the learned features.

    For two domains with covariances C and C′ of d features, the penalty is |C − C′|² / 4d², as in Deep CORAL
    (Sun and Saenko 2016). It is averaged over the pairs of domains that have two rows or more in the batch.
    Call it like the base loss, with `groups=`, (n,) integers, and `features=`, (n, d).

    Args:
        base: A loss that is a mean over samples. By default, `DefaultLoss`.
        weight: The factor on the penalty. With 0, this is the base loss.
    """

    @validate_settings
    def __init__(self, base: Loss | None = None, weight: _Weight = 1.0) -> None:
        super().__init__(base, weight)

    def _products(self, members: Tensor, features: Tensor) -> Tensor:
        # From the rows' dot products, since a batch mostly has fewer rows than features.
        sizes = members.sum(1, keepdim=True)
        centred = features - members.T @ (members / sizes @ features)
        shares = members / (sizes - 1)
        return shares @ (centred @ centred.T / (2 * features.shape[1])).square() @ shares.T


class MMD(_FeatureLoss):
    """Another loss, plus weight × the squared maximum mean discrepancy between the domains' learned features.

    The penalty is the biased estimate of Gretton et al. (2012), averaged over the pairs of domains that have
    two rows or more in the batch. Call it like the base loss, with `groups=`, (n,) integers, and `features=`,
    (n, features).

    Args:
        base: A loss that is a mean over samples. By default, `DefaultLoss`.
        weight: The factor on the penalty. With 0, this is the base loss.
        feature_kernel: The kernel on the features. By default an RBF whose median bandwidth follows them,
            with momentum 0.1. It must not be learnable.
    """

    @validate_settings
    def __init__(
        self,
        base: Loss | None = None,
        weight: _Weight = 1.0,
        feature_kernel: FeatureKernel = None,
    ) -> None:
        super().__init__(base, weight)
        self.feature_kernel = kernel_on_features(feature_kernel)

    def _products(self, members: Tensor, features: Tensor) -> Tensor:
        kernel, shares = self.feature_kernel.ensure_fitted(features), members / members.sum(1, keepdim=True)
        if self._is_stepping:
            kernel.update(features.detach())
        if any(getattr(part, "momentum", 0) for part in kernel.modules()):
            # Shrinking the features gains nothing, as the bandwidth follows. Unless the gradient knows that,
            # it shrinks them until they die. This factor is 1, and takes that direction out.
            spread = features.var(0).mean().clamp_min(torch.finfo(features.dtype).eps ** 2).sqrt()
            features = features * (spread.detach() / spread)
        return shares @ kernel(features, features) @ shares.T


class _AnnealedLoss(_DomainLoss):
    """The weight is at most 1 at first, since a network that has learned nothing is invariant too."""

    batches: Tensor

    def __init__(self, base: Loss | None, weight: float, anneal_steps: int) -> None:
        super().__init__(base, weight)
        self.anneal_steps = anneal_steps if weight > 1 else 0
        self.register_buffer("batches", torch.tensor(0))

    def _combine(self, value: Tensor, penalty: Tensor) -> Tensor:
        # Divided by the weight, as the authors do, so that the gradient does not jump when the weight does.
        final = (value + self.weight * penalty) / max(self.weight, 1)
        if not self._is_stepping:  # So that the validation losses of all epochs can be compared.
            return final
        self.batches += 1
        return torch.where(self.batches > self.anneal_steps, final, value + min(self.weight, 1) * penalty)


class IRM(_AnnealedLoss):
    """Another loss, plus weight × the penalty of invariant risk minimisation (IRMv1, Arjovsky et al. 2019).

    A domain's penalty is the squared derivative of its loss by a factor on the predictions, at 1. It is
    averaged over the domains that have two rows or more in the batch. Call it like the base loss, with
    `groups=`, (n,) integers.

    Args:
        base: A loss that is a mean over samples. By default, `DefaultLoss`.
        weight: The factor on the penalty. If it exceeds 1, the whole sum is divided by it.
        anneal_steps: In so many first training batches, the weight is at most 1.
    """

    @validate_settings
    def __init__(
        self, base: Loss | None = None, weight: _Weight = 100.0, anneal_steps: NonNegativeInt = 100
    ) -> None:
        super().__init__(base, weight, anneal_steps)

    def _penalty(
        self, members: Tensor, prediction: Tensor, target: Tensor, inputs: Tensor, features: Tensor | None
    ) -> Tensor:
        def total(factors: Tensor) -> Tensor:
            return len(factors) * self.base(factors[:, None] * prediction, target, inputs)

        # Unlike autograd.grad, this works in validation too, where gradients are off.
        slopes = torch.func.grad(total)(prediction.new_ones(len(prediction)))
        return ((members * slopes).sum(1) / members.sum(1)).square().mean()


class VREx(_AnnealedLoss):
    """Another loss, plus weight × its variance over the domains (V-REx, Krueger et al. 2021).

    The variance is the mean squared deviation, over the domains that have two rows or more in the batch. Call
    it like the base loss, with `groups=`, (n,) integers.

    Args:
        base: A loss that is a mean over samples. By default, `DefaultLoss`.
        weight: The factor on the penalty. If it exceeds 1, the whole sum is divided by it.
        anneal_steps: In so many first training batches, the weight is at most 1.
    """

    @validate_settings
    def __init__(
        self, base: Loss | None = None, weight: _Weight = 10.0, anneal_steps: NonNegativeInt = 100
    ) -> None:
        super().__init__(base, weight, anneal_steps)

    def _penalty(
        self, members: Tensor, prediction: Tensor, target: Tensor, inputs: Tensor, features: Tensor | None
    ) -> Tensor:
        risks = [self.base(prediction[rows], target[rows], inputs[rows]) for rows in members]
        return torch.stack(risks).var(correction=0)
