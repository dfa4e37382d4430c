import torch


def gaussian(sigma):
    return lambda x: torch.exp(-(x[:, None] - x[None]).square().sum(2) / (2 * sigma**2))


def laplacian(sigma):
    return lambda x: torch.exp(-(x[:, None] - x[None]).abs().sum(2) / sigma)


def matern(sigma, nu):
    def gram(x):
        r = (2 * nu) ** 0.5 * torch.linalg.vector_norm(x[:, None] - x[None], dim=2) / sigma
        return {0.5: 1, 1.5: 1 + r, 2.5: 1 + r + r**2 / 3}[nu] * torch.exp(-r)

    return gram


def delta(x):
    return (x[:, None] == x[None]).double().mean(2) + 0 * x.sum()


def polynomial(degree):
    return lambda x: (x @ x.T / x.shape[1] + 1) ** degree


def linear(x):
    return x @ x.T


def biased(gram_x, gram_y):
    m = len(gram_x)
    centring = torch.eye(m, dtype=torch.float64) - 1 / m
    return torch.trace(gram_x @ centring @ gram_y @ centring) / (m - 1) ** 2


def unbiased(gram_x, gram_y):
    """The U-statistic in its usual three-term form."""
    m = len(gram_x)
    a, b = (gram - gram.diagonal().diag() for gram in (gram_x, gram_y))
    terms = torch.trace(a @ b) + a.sum() * b.sum() / ((m - 1) * (m - 2)) - 2 * (a @ b).sum() / (m - 2)
    return terms / (m * (m - 3))


def value_and_gradients(x, y, x_gram, y_gram, estimator="biased"):
    x, y = (t.detach().double().requires_grad_() for t in (x, y))
    value = {"biased": biased, "unbiased": unbiased}[estimator](x_gram(x), y_gram(y))
    return value.detach(), *torch.autograd.grad(value, (x, y))
