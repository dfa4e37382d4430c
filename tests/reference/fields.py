"""Vector fields with known parts, finite differences, and a dense solve in numpy."""

import numpy as np


def eddies(x):
    """A flow in the plane without sources: the rotated gradient of a stream function."""
    a, b = x.T
    wave = np.cos(a / 2 + b)
    return np.c_[np.sin(a) * np.cos(b) + wave / 2, -np.cos(a) * np.sin(b) - wave / 4]


def sources(x):
    """A flow in the plane without curl: the gradient of sin(a + b/2) − cos(b)."""
    a, b = x.T
    return np.c_[np.cos(a + b / 2), np.cos(a + b / 2) / 2 + np.sin(b)]


def observed(flow, rows, noise=0.1, seed=0, dimensions=2):
    random = np.random.default_rng(seed)
    x = random.uniform(-3, 3, (rows, dimensions))
    return x, flow(x) + noise * random.normal(size=x.shape)


def short_tracks(count, seed):
    """Tight clusters of ten rows, each with an error of its own. Returns positions, vectors and tracks."""
    starts, errors = observed(np.zeros_like, count, noise=0.2, seed=seed)
    x = starts.repeat(10, 0) + 0.01 * np.random.default_rng(seed).normal(size=(10 * count, 2))
    return x, eddies(x) + errors.repeat(10, 0), np.arange(count).repeat(10)


def jacobians(function, x, step=1e-4):
    """(rows, outputs, columns), by central differences."""
    shifts = step * np.eye(x.shape[1])
    return np.stack([(function(x + shift) - function(x - shift)) / (2 * step) for shift in shifts], -1)


def relative_divergence(found):
    return np.abs(np.trace(found, axis1=1, axis2=2)).max() / np.abs(found).max()


def relative_curl(found):
    return np.abs(found - found.transpose(0, 2, 1)).max() / np.abs(found).max()


def helmholtz_gram(x, z, weights, bandwidths):
    """(a·d, b·d), for the curl-free and the divergence-free kernel, each scaled to a diagonal of 1."""
    d, blocks = x.shape[1], 0
    for weight, bandwidth, is_curl_free in zip(weights, bandwidths, (True, False), strict=True):
        r = (x[:, None] - z) / bandwidth
        outer, squares = r[..., None] * r[..., None, :], (r**2).sum(2)[..., None, None]
        block = np.eye(d) - outer if is_curl_free else (outer + (d - 1 - squares) * np.eye(d)) / (d - 1)
        blocks = blocks + weight * block * np.exp(-squares / 2)
    return blocks.transpose(0, 2, 1, 3).reshape(len(x) * d, -1)


def dense_ridge(gram, x, y, ridge, weights=None):
    """Solve the bordered system of kernel ridge regression with a free intercept. Return the fitted field."""
    rows, outputs = y.shape
    noise = np.diag(np.repeat(ridge / (np.ones(rows) if weights is None else weights), outputs))
    ones = np.tile(np.eye(outputs), (rows, 1))
    system = np.block([[gram(x, x) + noise, ones], [ones.T, np.zeros((outputs, outputs))]])
    solution = np.linalg.solve(system, np.r_[y.ravel(), np.zeros(outputs)])
    return lambda new: (gram(new, x) @ solution[:-outputs]).reshape(-1, outputs) + solution[-outputs:]
