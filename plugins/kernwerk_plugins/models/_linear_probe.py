"""Fits a network's last layer to the features of the layers before it."""

import torch
from torch import Tensor, nn

from kernwerk import Split, align

# They bound the time of the probe, and the memory of one forward pass.
_MAX_ROWS, _CHUNK_ROWS = 2048, 32
# As multiples of the features' total variance. Leave-one-out error chooses among them.
_PENALTIES = torch.logspace(-2, 2, 9, dtype=torch.float64)


@torch.no_grad()
def fit_head(model: nn.Module, head: nn.Linear, train: Split) -> None:
    """Fit the head by ridge regression. From a random head, the first steps would train that layer alone."""
    from sklearn.linear_model import RidgeCV

    chosen = torch.linspace(0, len(train) - 1, min(len(train), _MAX_ROWS)).long()
    seen: list[Tensor] = []
    was_training = model.training
    with head.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0])):
        model.eval()
        outputs = [model(train.inputs[part].to(head.weight)) for part in chosen.split(_CHUNK_ROWS)]
        model.train(was_training)
    features = torch.cat(seen).cpu().double()
    _, targets = align(torch.cat(outputs).cpu(), train.targets[chosen].cpu())
    variance = features.var(0, correction=0).sum()
    if variance:
        ridge = RidgeCV((variance * _PENALTIES).numpy()).fit(features.numpy(), targets.double().numpy())
        head.weight.copy_(torch.tensor(ridge.coef_).view_as(head.weight))
        head.bias.copy_(torch.tensor(ridge.intercept_))
