from torch import Tensor
from torch.nn import functional

from kernwerk import KernwerkError, Loss, align


class SquaredError(Loss):
    """Mean squared error; for classes, of the scores against one-hot targets.

    It has no parameters. Call it with (n, outputs) predictions, and targets of that shape or (n,) integer
    class labels.
    """

    is_squared_error = True

    def forward(self, prediction: Tensor, target: Tensor, inputs: Tensor | None = None) -> Tensor:
        return functional.mse_loss(*align(prediction, target))


class AbsoluteError(Loss):
    """Mean absolute error; for classes, of the scores against one-hot targets.

    It has no parameters. Call it with (n, outputs) predictions, and targets of that shape or (n,) integer
    class labels.
    """

    def forward(self, prediction: Tensor, target: Tensor, inputs: Tensor | None = None) -> Tensor:
        return functional.l1_loss(*align(prediction, target))


class CrossEntropy(Loss):
    """Cross-entropy of logits against class labels or one-hot targets.

    It has no parameters. Call it with (n, classes) logits, and (n,) integer labels or (n, classes) targets.
    """

    needs_classes = True

    def forward(self, prediction: Tensor, target: Tensor, inputs: Tensor | None = None) -> Tensor:
        prediction, target = align(prediction, target)
        if prediction.shape[1] < 2:
            raise KernwerkError("Cross-entropy of one logit is always 0. Give a logit for each class.")
        return functional.cross_entropy(prediction, target)
