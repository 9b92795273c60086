"""Two-stage least squares from stored moments, so that each restricted fit costs microseconds."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

_BLOCK_COUNT = 32  # Contiguous blocks of rows, which the standard errors take as independent.
_RANK_TOLERANCE = 1e-11  # On the eigenvalues of a correlation matrix.


class Estimate(NamedTuple):
    coefficients: np.ndarray  # [regressors]
    covariance: np.ndarray  # [regressors, regressors]

    @property
    def standard_errors(self) -> np.ndarray:
        return np.sqrt(np.diag(self.covariance))


@dataclass(frozen=True, eq=False)
class Moments:
    """The moments of a linear equation. Its variables are the regressors, then the target."""

    # [blocks, rank, variables] Each block's products with the orthonormalized instruments.
    block_projections: np.ndarray
    covariance: np.ndarray  # [variables, variables] Uncentered.
    whitening: np.ndarray  # [rank, instruments] Orthonormalizes the instruments.

    @classmethod
    def from_series(cls, variables: np.ndarray, instruments: np.ndarray) -> Moments:
        """Return the moments of `variables` and `instruments`, both of shape [series, rows]."""
        row_count = variables.shape[1]
        edges = np.linspace(0, row_count, min(_BLOCK_COUNT, row_count) + 1).astype(int)
        products = [instruments[:, a:b] @ variables[:, a:b].T for a, b in pairwise(edges)]
        whitening = compute_whitening(instruments @ instruments.T)
        return cls(whitening @ np.stack(products), variables @ variables.T / row_count, whitening)

    def solve(self, basis: np.ndarray, offset: np.ndarray | None = None) -> Estimate:
        """Return the estimate among the coefficient vectors `offset + basis @ free`.

        The variance of each free parameter is the larger of the block-robust one and the classical
        one. The first alone is too small for a regressor that moves in only a few blocks.

        Args:
            basis: Shape [regressors, free parameters].
            offset: [regressors] The default is 0.
        """
        offset = np.zeros(len(basis)) if offset is None else offset
        projections = self.block_projections.sum(axis=0)
        design = projections[:, :-1] @ basis
        whitening = compute_whitening(design.T @ design)
        inverse = whitening.T @ whitening
        solver = basis @ inverse @ design.T
        coefficients = offset + solver @ (projections @ np.append(-offset, 1))
        scores = self.block_projections @ np.append(-coefficients, 1) @ solver.T
        robust = scores.T @ scores
        classical = self.compute_residual_variance(coefficients) * basis @ inverse @ basis.T
        shortfall = np.maximum(np.diag(classical) - np.diag(robust), 0)
        return Estimate(coefficients, robust + np.diag(shortfall))

    def compute_residual_variance(self, coefficients: np.ndarray) -> float:
        weights = np.append(-coefficients, 1)
        return max(float(weights @ self.covariance @ weights), 0.0)

    def compute_predictable_energy(self, coefficients: np.ndarray) -> tuple[float, float]:
        """Return the residual energy that the instruments explain, and its chance level."""
        scores = self.block_projections @ np.append(-coefficients, 1)
        return float(np.sum(scores.sum(axis=0) ** 2)), float(np.sum((scores - scores.mean(0)) ** 2))


def compute_whitening(gram: np.ndarray) -> np.ndarray:
    """Return [rank, series] the matrix that orthonormalizes series with the Gram matrix `gram`."""
    norms = np.sqrt(np.diag(gram))
    scales = np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)
    eigenvalues, vectors = np.linalg.eigh(gram * np.outer(scales, scales))
    is_kept = eigenvalues > _RANK_TOLERANCE
    return (vectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])).T * scales


def solve_least_squares(variables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients and [rows] residuals of the last of `variables` on the others."""
    gram = variables @ variables.T
    whitening = compute_whitening(gram[:-1, :-1])
    coefficients = whitening.T @ (whitening @ gram[:-1, -1])
    return coefficients, np.append(-coefficients, 1) @ variables
