import pytest
import torch
from torch import nn

from kernwerk import Data, KernwerkError, Shape, Split, fit
from reference.circumstances import limit_memory

X = torch.linspace(0, 1, 40)[:, None]
DATA = Data(Shape((1,), ("y",)), Split(X, 2 * X))


def test_a_constructor_is_stopped_at_the_layer_that_is_too_much(monkeypatch):
    limit_memory(monkeypatch, 250_000)
    built = []

    def make():
        for _ in range(1000):
            built.append(nn.Linear(100, 100))

    with pytest.raises(KernwerkError, match="Use a smaller model"):
        fit(DATA, make, "mse")
    assert len(built) == 3  # Each has 40,400 bytes, and as many for its gradient.
    nn.Linear(1000, 100)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_the_need_is_what_a_step_allocates(kind, monkeypatch):
    model = nn.Sequential(nn.Linear(1, 30).requires_grad_(False), nn.Linear(30, 1))
    optimizer = kind(model.parameters())
    model(X).sum().backward()
    optimizer.step()
    made = [p.grad for p in model.parameters() if p.grad is not None]
    made += [value for state in optimizer.state.values() for value in state.values() if value.ndim]
    size = sum(each.nbytes for each in made)
    solver = {"_name_": "gradient", "optimizer": kind, "patience": None}
    limit_memory(monkeypatch, size)
    fit(DATA, model, "mse", solver, trainer={"max_steps": 1}, intervals=False)
    limit_memory(monkeypatch, size - 1)
    with pytest.raises(KernwerkError, match="needs at least"):
        fit(DATA, model, "mse", solver)


def test_a_model_that_fits_only_without_its_optimiser_is_refused(monkeypatch):
    limit_memory(monkeypatch, 3 * 4 * 256**2)
    with pytest.raises(KernwerkError, match="Training this model needs at least"):
        fit(DATA, "mlp", "mse")
