"""HSIC under torch.compile and torch.func, and its second derivatives."""

import pickle
import weakref
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

from kernwerk import Kernel, KernwerkError, KernwerkWarning
from kernwerk_plugins.hsic import FeatureHSICLoss, HSICLoss, cka, hsic
from kernwerk_plugins.kernels import RBF, Columns, Laplacian, Linear, Polynomial, Product, Sum
from reference import hsic as reference


class Matern(Kernel):
    def forward(self, x, z):
        distances = torch.cdist(x, z)
        return (1 + distances) * (-distances).exp()


KERNELS = {
    "rbf": lambda: RBF(1.5),
    "learnable": lambda: RBF(1.5, learnable=True),
    "median": lambda: RBF().fit(torch.randn(20, 2)),
    "laplacian": lambda: Laplacian(2.0),
    "linear": Linear,
    "sum": lambda: Sum([RBF(1.0), Polynomial(2)]),
    "columns": lambda: Product([Columns(RBF(1.0), [0]), Columns(RBF(3.0), [1])]),
    "third party": Matern,
}
each_kernel = pytest.mark.parametrize("make", KERNELS.values(), ids=KERNELS)
each_estimator = pytest.mark.parametrize("estimator", ["biased", "unbiased"])


def sample(m=12, dtype=torch.float64):
    x = torch.randn(m, 2, dtype=dtype)
    return x.requires_grad_(), (x.detach().square() + torch.randn_like(x)).requires_grad_()


def with_gradients(value, *leaves):
    return value, *torch.autograd.grad(value, leaves)


def compiled(function, backend="aot_eager", fullgraph=True):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=fullgraph)


@pytest.mark.slow
@each_kernel
def test_one_graph_gives_the_eager_value_and_gradients(make):
    kernels, (x, y) = (make(), make()), sample()
    leaves = x, y, *kernels[1].parameters()
    found = with_gradients(compiled(lambda x, y: hsic(x, y, *kernels, "unbiased"))(x, y), *leaves)
    assert_close(found, with_gradients(hsic(x, y, *kernels, "unbiased"), *leaves))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_step_follows_new_sizes_and_bandwidths(backend, request):
    if backend == "inductor":  # It tries each set of vector instructions in a process that imports torch.
        request.getfixturevalue("forked")
    model, loss, trained = torch.nn.Linear(3, 4), HSICLoss(), HSICLoss(RBF(2.0), RBF(0.7))
    loss.load_state_dict(trained.state_dict())
    step = compiled(lambda x, labels: loss(model(x), labels, x), backend)
    for m, sigma in ((40, 2.0), (31, 2.0), (300, 1.1)):
        x, labels = torch.randn(m, 3), torch.randint(4, (m,))
        loss.input_kernel.bandwidth.fill_(sigma)
        residuals = torch.eye(4)[labels] - model(x)
        expected = reference.biased(
            reference.gaussian(sigma)(x.double()), reference.gaussian(0.7)(residuals.double())
        )
        assert_close(
            *(with_gradients(v.float(), model.weight) for v in (step(x, labels), expected)),
            rtol=1e-3,
            atol=1e-8,
        )
    with pytest.raises(KernwerkError, match="NaN or infinity in the inputs"):
        compiled(loss, backend)(model(x), labels, x / 0)
    with pytest.raises(RuntimeError, match="labels must be 0 to 3"):
        step(x, labels + 1)


@pytest.mark.slow
@pytest.mark.usefixtures("forked", "undrawn")
def test_a_run_under_inductor_gives_the_eager_model(kernwerk):
    """It follows the test above, which has started Inductor."""
    from torch._inductor import compile_fx

    data = "data=synthetic data.n=64 data.features=3 data.test_rows=16"
    run = f"{data} model.width=8 model.dropout=0 solver.warm_start=false trainer.max_epochs=3"
    torch.compiler.reset()
    with patch.object(compile_fx, "compile_fx", wraps=compile_fx.compile_fx) as inductor:
        found = kernwerk(run, "trainer.precision=64 trainer.compile=true")
    assert found.metrics == pytest.approx(kernwerk(run, "trainer.precision=64").metrics, rel=1e-6)
    assert inductor.called


@pytest.mark.slow
def test_a_compiled_call_still_warns_and_refuses():
    x, y = sample(40)
    wide, linear, usual = RBF(1e4), Linear(), RBF(1.0)
    with pytest.warns(KernwerkWarning, match="on y is nearly constant"):
        compiled(hsic)(x, y, usual, wide)
    with pytest.raises(RuntimeError, match="NaN or infinity"):
        compiled(hsic)(x / 0, y, linear, usual)
    with pytest.raises(Exception, match="must be fitted before it is compiled"):
        compiled(hsic)(x, y, RBF(), usual)


@pytest.mark.slow
@pytest.mark.parametrize("make", [HSICLoss, FeatureHSICLoss, lambda: HSICLoss(rank=4)])
def test_what_cannot_be_one_graph_still_compiles_with_breaks(make):
    plain, loss = make(), make()
    step = compiled(loss, fullgraph=False)
    for scale in (1, 3):
        x, y = sample(30)
        more = {"features": scale * x} if loss.needs_features else {}
        assert_close(*(with_gradients(f(y, 0 * x, x, **more), y) for f in (step, plain)))
    assert_close(loss.state_dict(), plain.state_dict())


@pytest.mark.slow
def test_a_graph_for_fitted_kernels_does_not_serve_unfitted_ones():
    (x, y), step = sample(), compiled(hsic, fullgraph=False)
    step(x, y, RBF(1.0), RBF(1.0))
    assert_close(step(x, y, RBF(), RBF()), hsic(x, y))
    assert_close(step(x, y), hsic(x, y))


@each_estimator
@each_kernel
def test_grad_and_vmap_agree_with_a_loop(make, estimator):
    kernels, batches = (make(), make()), [sample() for _ in range(3)]
    function = torch.func.grad_and_value(lambda x, y: hsic(x, y, *kernels, estimator), (0, 1))
    gradients, values = torch.vmap(function)(*map(torch.stack, zip(*batches, strict=True)))
    for index, (x, y) in enumerate(batches):
        expected = with_gradients(hsic(x, y, *kernels, estimator), x, y)
        assert_close((values[index], gradients[0][index], gradients[1][index]), expected)


def test_an_ensemble_of_losses_and_labels_under_vmap():
    losses = [HSICLoss(RBF(sigma), RBF(1.0, learnable=True)) for sigma in (0.5, 2.0)]
    scores, labels, x = torch.randn(2, 20, 3), torch.randint(3, (2, 20)), torch.randn(20, 2)

    def call(state, scores, labels):
        return torch.func.functional_call(losses[0], state, (scores, labels, x))

    state = torch.func.stack_module_state(losses)
    expected = torch.stack([loss(*batch, x) for loss, *batch in zip(losses, scores, labels, strict=True)])
    assert_close(torch.vmap(call)(state, scores, labels), expected)
    with pytest.raises(KernwerkError, match="labels must be"):
        torch.vmap(call)(state, scores, labels + 1)


def test_what_torch_func_cannot_do_is_refused():
    x, y = sample()
    for arguments, settings, message in (
        ((x,), {}, "cannot adapt"),
        ((x, RBF(1.0), RBF(1.0)), {"rank": 4}, "Leave out rank"),
        ((x / 0, RBF(1.0), RBF(1.0)), {}, "NaN or infinity in y"),
    ):
        with pytest.raises(KernwerkError, match=message):
            torch.vmap(hsic, (0, *[None] * len(arguments)))(y[None], *arguments, **settings)
    many = torch.zeros(1_000_000)
    with pytest.raises(KernwerkError, match="GB are free"):
        torch.func.grad(hsic)(many, many, RBF(1.0), RBF(1.0))
    with pytest.raises(KernwerkError, match="Leave out rank"):
        torch.autograd.grad(hsic(x, y, rank=4), x, create_graph=True)


@each_estimator
@each_kernel
def test_second_derivatives_match_finite_differences(make, estimator):
    kernels = make(), make()
    assert torch.autograd.gradgradcheck(lambda x, y: hsic(x, y, *kernels, estimator), sample(6), atol=1e-7)


def test_the_hessian_is_the_textbooks_also_with_equal_rows_and_related_arguments():
    x = sample(4)[0].detach().repeat(2, 1)
    kernels = RBF(1.5), RBF(1.0)

    def textbook(x):
        k, other = (
            (-(z[:, None] - z).square().sum(2) / (2 * s**2)).exp() for z, s in ((x, 1.5), (x.sin(), 1))
        )
        return reference.biased(k, other)

    expected = torch.autograd.functional.hessian(textbook, x)
    assert_close(torch.autograd.functional.hessian(lambda x: hsic(x, x.sin(), *kernels), x), expected)
    assert_close(torch.func.hessian(lambda x: hsic(x, x.sin(), *kernels))(x), expected)


def test_a_batch_of_outer_gradients():
    x, y = sample()
    value, outer = hsic(x, y), torch.tensor([1.0, 3.0], dtype=torch.float64)
    (found,) = torch.autograd.grad(value, y, outer, retain_graph=True, is_grads_batched=True)
    assert_close(found, outer[:, None, None] * torch.autograd.grad(value, y)[0])


def test_a_second_derivative_reaches_the_bandwidth():
    loss, (x, y) = HSICLoss(RBF(1.0, learnable=True), RBF(1.0)).double(), sample(6)

    def call(y, log_factor):
        return torch.func.functional_call(loss, {"input_kernel.log_factor": log_factor}, (y, 0 * x, x))

    assert torch.autograd.gradgradcheck(call, (y, loss.input_kernel.log_factor), atol=1e-7)


def test_only_a_second_derivative_minds_a_change_in_place():
    x, y = sample()
    value = hsic(x := x.detach(), y)
    x *= 2
    torch.autograd.grad(value, y, retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        torch.autograd.grad(value, y, create_graph=True)


@pytest.mark.parametrize("kernels", [(), (RBF(1.0), RBF(2.0))], ids=["linear", "rbf"])
def test_cka_composes_too(kernels):
    x, y = sample()
    expected = with_gradients(cka(x, y, *kernels), x)
    assert_close(with_gradients(compiled(cka)(x, y, *kernels), x), expected)
    assert_close(torch.func.grad_and_value(cka)(x, y, *kernels)[::-1], expected)


def test_a_loss_lets_go_of_its_batch_and_takes_inference_tensors():
    x, y = torch.randn(12, 2), sample()[1]
    value, alive = hsic(x, y), weakref.ref(x)
    value.backward()
    del x
    assert alive() is None
    with torch.inference_mode():
        x = torch.randn(12, 2)
    assert_close(*(torch.autograd.grad(hsic(rows, y), y, create_graph=True) for rows in (x, x.clone())))


def test_torch_func_refuses_a_provisional_bandwidth():
    loss, (x, y) = HSICLoss().eval(), sample()
    loss(y, x, x)
    with pytest.raises(KernwerkError, match="cannot adapt"):
        torch.func.grad(loss.train())(y, x, x)


def test_a_smooth_kernel_on_cdist_keeps_its_curvature_at_equal_rows():
    class Gaussian(Kernel):
        def forward(self, x, z):
            return (torch.cdist(x, z) ** 2 / -2).exp()

    x, y = (rows.detach().round() for rows in sample())
    found = (torch.func.hessian(hsic)(y, x, kernel, RBF(1.0)) for kernel in (Gaussian(), RBF(1.0)))
    assert_close(*found)


def test_kernels_compile_however_they_were_made():
    (x, y), copied = sample(), pickle.loads(pickle.dumps(RBF(1.0)))
    assert_close(compiled(lambda x, y: hsic(x, y, copied, RBF(2.0)))(x, y), hsic(x, y, RBF(1.0), RBF(2.0)))
    with torch.device("meta"):
        assert HSICLoss(RBF(1.0)).residual_kernel.needs_fit()
