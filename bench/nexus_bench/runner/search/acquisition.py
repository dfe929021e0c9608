"""Scores candidate trials by their expected improvement under scikit-learn's Gaussian process.

A dozen trials cannot fit a kernel, so the kernel is fixed. Trials of smaller scales are correlated
observations with their own offset.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

Array = NDArray[np.float64]

# In standard deviations of the warped losses.
_AMPLITUDE = 1.25
_NOISE = 0.05
_SCALE_OFFSET = 2.5
_MIN_IMPROVEMENT = 0.05  # discounts small improvements, so trials do not cluster at the best one

_SCALE_LENGTH = 2.7  # neighboring scales have a correlation of 0.9
_UNCOMPRESSED_EXCESS = 1.5  # in median excess losses


def compute_expected_improvement(
    inputs: Array, losses: Array, candidates: Array, prior_slopes: Array
) -> Array:
    """Return each candidate's expected improvement on the best trial of its scale.

    Args:
        inputs: One row per trial: its coordinates in length scales, then the index of its scale.
        losses: One per trial, infinite if it diverged.
        candidates: Rows like those of `inputs`, all of one scale that has a trial.
        prior_slopes: The gradient of the prior mean, with one element per column of `inputs`.
    """
    # The import takes a second, and most commands run no joint search.
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import RBF, Matern

    ones = np.ones(inputs.shape[1] - 1)
    kernel = _AMPLITUDE**2 * Matern([*ones, _SCALE_LENGTH], nu=2.5)
    kernel += _SCALE_OFFSET**2 * RBF([*np.inf * ones, 1e-3])  # 1 within a scale, and otherwise 0
    residuals = _warp_losses(losses, inputs[:, -1]) - inputs @ prior_slopes
    regressor = GaussianProcessRegressor(kernel, alpha=_NOISE**2, optimizer=None)
    regressor.fit(inputs, residuals - residuals.mean())

    evaluated = inputs[inputs[:, -1] == candidates[0, -1]]
    best = (regressor.predict(evaluated) + evaluated @ prior_slopes).min()
    mean, deviation = regressor.predict(candidates, return_std=True)
    z = (best - _MIN_IMPROVEMENT - mean - candidates @ prior_slopes) / deviation
    return np.asarray(deviation * (z * ndtr(z) + np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)))


def _warp_losses(losses: Array, scales: Array) -> Array:
    """Standardize the excess over each scale's best loss, and compress large ones.

    Without the compression, one nearly diverged trial would hide the differences among good ones.
    """
    is_finite = np.isfinite(losses)
    best = np.array([losses[scales == scale].min() for scale in scales])
    excess = losses[is_finite] - best[is_finite]
    typical = np.median(excess[excess > 0]) if excess.any() else 1.0
    warped = np.log1p(excess / (_UNCOMPRESSED_EXCESS * typical))
    targets = np.full(len(losses), max(warped.max(initial=0), 1) + 0.5)
    targets[is_finite] = warped
    return np.asarray((targets - targets.mean()) / (targets.std() or 1))
