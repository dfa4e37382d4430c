import numpy as np


def chain(seed, trials=10, steps=50, tails=False):
    """Four series of (trials, steps): x0 drives x1 linearly, and x1 drives x2 by its square."""
    random = np.random.default_rng(seed)
    shape = (trials, steps + 30, 4)
    x = random.standard_t(4, shape) if tails else random.normal(size=shape)
    for t in range(1, shape[1]):
        x[:, t] += 0.4 * x[:, t - 1]
        x[:, t, 1] += 0.5 * x[:, t - 1, 0]
        x[:, t, 2] += 0.4 * (x[:, t - 1, 1] ** 2 - 1.6)
    return x[:, 30:]


CHAIN = {("x0", "x1"), ("x1", "x2")}


def selected(edges):
    return set(edges.loc[edges["selected"], ["cause", "effect"]].itertuples(index=False, name=None))


def best(edges, count):
    return set(edges[["cause", "effect"]].head(count).itertuples(index=False, name=None))
