"""Multivariate regression with covariance estimation (Rothman, Levina and Zhu 2010)."""

from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.covariance import graphical_lasso
from sklearn.linear_model import Lasso

_MOST_ROUNDS, _TOLERANCE = 30, 1e-3


class MRCE(RegressorMixin, BaseEstimator):
    """Minimises tr(RᵀRΩ)/l − log det Ω + 2α·|B|₁ + β·|Ω off its diagonal|₁, with R = Y − XB centred.

    It alternates a graphical lasso for Ω with a lasso for B.
    """

    def __init__(self, alpha: float = 1.0, beta: float = 1.0) -> None:
        self.alpha, self.beta = alpha, beta

    def fit(self, x: np.ndarray, y: np.ndarray) -> Self:
        x_mean, y_mean = x.mean(0), y.mean(0)
        x, y, outputs = x - x_mean, y - y_mean, y.shape[1]
        lasso = Lasso(self.alpha / outputs, fit_intercept=False, warm_start=True, max_iter=10_000)
        self.coef_ = np.zeros((x.shape[1], outputs))
        for _ in range(_MOST_ROUNDS):
            residuals, before = y - x @ self.coef_, self.coef_
            self.precision_ = graphical_lasso(residuals.T @ residuals / len(y), self.beta, enet_tol=1e-8)[1]
            # With Ω = SSᵀ the first term is |YS − XBS|²/l: one lasso on the entries of B, row by row.
            root = np.linalg.cholesky(self.precision_)
            self.coef_ = lasso.fit(np.kron(x, root.T), (y @ root).ravel()).coef_.reshape(before.shape).copy()
            if np.abs(self.coef_ - before).sum() <= _TOLERANCE * np.abs(self.coef_).sum():
                break
        self.intercept_ = y_mean - x_mean @ self.coef_
        return self

    def predict(self, x: np.ndarray) -> np.ndarray:
        return x @ self.coef_ + self.intercept_
