"""A torch loss, or any function of (prediction, target), as a `Loss`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from kernwerk._errors import KernwerkError
from kernwerk._interfaces.loss import Loss, align

_TAKE_INDICES = (nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss)
_FUNCTIONS_OF_INDICES = (functional.cross_entropy, functional.nll_loss, functional.multi_margin_loss)
_NON_NEGATIVE_FUNCTIONS = (
    functional.binary_cross_entropy,
    functional.binary_cross_entropy_with_logits,
    functional.poisson_nll_loss,
)
_CALL_ERRORS = (RuntimeError, TypeError, ValueError, IndexError)


class LossAdapter(Loss):
    """Calls `criterion` with two (n, outputs) tensors, or with (n,) class indices if it needs those."""

    def __init__(self, criterion: Callable[..., Tensor]) -> None:
        super().__init__()
        self.criterion = criterion
        inner = criterion.func if isinstance(criterion, partial) else criterion
        options = criterion.keywords if isinstance(criterion, partial) else {}
        reduction = options.get("reduction", getattr(inner, "reduction", "mean"))
        weighted = options.get("weight", getattr(inner, "weight", None)) is not None
        self._name = getattr(inner, "__name__", type(inner).__name__)
        self._takes_indices = isinstance(inner, _TAKE_INDICES) or inner in _FUNCTIONS_OF_INDICES
        self._takes_log_probabilities = isinstance(inner, nn.NLLLoss) or inner is functional.nll_loss
        self._checked = False
        self.needs_classes = self._takes_indices
        self.is_squared_error = (type(inner) is nn.MSELoss or inner is functional.mse_loss) and not weighted
        # With class weights, torch divides by the sum of the batch's weights.
        self.spans_batch = reduction == "sum" or (weighted and self._takes_indices)
        self.monitored = "validation_loss"

    def forward(self, prediction: Tensor, target: Tensor, inputs: Tensor | None = None) -> Tensor:
        prediction, target = align(prediction, target)
        if self._takes_log_probabilities:  # Unbounded on logits; log-probabilities stay as they are.
            prediction = prediction.log_softmax(1)
        value = self._value(prediction, target) if self._checked else self._first_value(prediction, target)
        if not isinstance(value, Tensor) or value.shape not in ((), (1,), target.shape[:1], target.shape):
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise KernwerkError(f"The loss {self._name} must return a scalar tensor, not {found}.")
        return value.mean() if value.ndim else value

    def _value(self, prediction: Tensor, target: Tensor) -> Tensor:
        return self.criterion(prediction, target.argmax(1) if self._takes_indices else target)

    def _first_value(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Call the criterion under `_MisuseGuard`, and find out whether it needs class indices."""
        try:
            with _MisuseGuard(self._name, len(target)):
                value = self._value(prediction, target)
        except KernwerkError:
            raise
        except _CALL_ERRORS as error:
            if not self._takes_indices and _is_one_hot(target):
                self._takes_indices = True
                return self._first_value(prediction, target)
            raise KernwerkError(
                f"The loss {self._name} must take a prediction and a target of shape {tuple(target.shape)}, "
                f"but gave: {' '.join(str(error).split()).removesuffix('.')}. For other arguments, subclass "
                "kernwerk.Loss."
            ) from error
        self._checked = len(target) > 1
        return value


class _MisuseGuard(TorchFunctionMode):
    """Rejects torch calls that would train a wrong model with at most a warning."""

    def __init__(self, name: str, rows: int) -> None:
        super().__init__()
        self._name, self._rows = name, rows

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rows, kwargs = self._rows, kwargs or {}
        if func in _NON_NEGATIVE_FUNCTIONS and (args[1] < 0).any():  # The loss would be unbounded below.
            raise KernwerkError(
                f"The loss {self._name} takes no negative targets, and a run standardises numeric ones. Make "
                "the target a class, with an output for each; or, as for several labels a row, train with "
                "kernwerk.lightning.KernwerkModule."
            )
        # (rows,) against (rows, 1) compares each prediction with every target.
        shapes = {tuple(each.shape) for each in (*args, *kwargs.values()) if isinstance(each, Tensor)}
        mixed = rows > 1 and {(rows,), (rows, 1)} <= shapes
        if not (mixed and getattr(func, "__name__", "").endswith("_loss")):
            result = func(*args, **kwargs)
            if not (mixed and isinstance(result, Tensor) and result.shape == (rows, rows)):
                return result
        raise KernwerkError(
            f"The loss {self._name} broadcasts shape ({rows},) against ({rows}, 1). Prediction and target "
            "both come as (rows, outputs), so squeeze both or neither."
        )


def _is_one_hot(target: Tensor) -> bool:
    return target.shape[1] > 1 and bool(((target == 0) | (target == 1)).all() and (target.sum(1) == 1).all())
