import numpy as np

from kernwerk import Problem, Shape, Split, build
from kernwerk_plugins.matrix_kernel import BlockDescent, MatrixKernelModel


def kronecker_solve(terms, targets, ridge):
    """Σ KCL + ridge·C = Y as one dense system; rows of it where Y is NaN are left out."""
    system = sum(np.kron(gram, output_kernel) for gram, output_kernel in terms) + ridge * np.eye(targets.size)
    seen = ~np.isnan(targets.ravel())
    solution = np.zeros(targets.size)
    solution[seen] = np.linalg.solve(system[np.ix_(seen, seen)], targets.ravel()[seen])
    return solution.reshape(targets.shape)


def objective(grams, targets, weights, output_kernel, lam):
    """J at the best C, without ω."""
    gram = np.tensordot(weights, grams, 1)
    c = kronecker_solve([(gram, output_kernel)], targets, lam * len(targets))
    fitted = gram @ c @ output_kernel
    return np.nansum((fitted - targets) ** 2) / len(targets) + lam * np.trace(c.T @ fitted)


def additive_problem(rows, outputs, columns=10, seed=0):
    """Four signals of the first three columns, mixed into the outputs, with noise of deviation 0.7."""
    random = np.random.default_rng(seed)
    mixing = random.normal(size=(4, outputs)) / 2
    x = random.normal(size=(rows, columns))
    signals = np.c_[np.sin(2 * x[:, 0]), x[:, 1] ** 2 - 1, np.tanh(2 * x[:, 2]), np.abs(x[:, 0]) - 0.8]
    y = signals @ mixing + 0.7 * random.normal(size=(rows, outputs))
    return x, y - y.mean(0)


def column_grams(x, z, gammas=(0.1, 0.5, 2.5)):
    return np.stack([np.exp(-g * (x[:, j, None] - z[:, j]) ** 2) for j in range(x.shape[1]) for g in gammas])


def start_descent(x, y, model=None, **settings):
    """A solver that is ready for its first step on these tensors, with no trainer around it."""
    model = model or MatrixKernelModel(Shape(x.shape[1:], tuple(map(str, range(y.shape[1])))))
    solver = BlockDescent(**settings)
    solver.start(Problem(model, build("loss", "mse"), Split(x, y), 0))
    return solver


def take_steps(solver, most):
    for _ in range(most):
        if solver.step(solver.problem.train).done:
            break
