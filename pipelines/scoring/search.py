"""Find good coefficients in few evaluations: a Gaussian process on ranked scores, started from the stale model.

Ranks, because a few settings ruin the model, and their scores would drown the small differences among the rest.
"""

from collections.abc import Callable

import numpy as np

from registry.weights.tensor import Array

SCALES = [step / 10 for step in range(6, 23, 2)]
SHIFTS = [step / 10 for step in range(1, 7)]
"""The paper's grid: of the task vector's weight, and of each lm vector's."""
_LENGTH_SCALE = 0.35
"""The kernel's length scale, as a share of each coefficient's range."""
_NOISE = 0.1


def search(candidates: Array, start: int, gain: Callable[[int], float], budget: int) -> dict[int, float]:
    """The gains of the rows of `candidates` that were tried, in order. Higher is better."""
    points = (candidates - candidates.min(0)) / np.maximum(np.ptp(candidates, axis=0), 1e-12)
    tried = {start: gain(start)}
    while len(tried) < min(budget, len(points)):
        promise = _expected_improvement(points, list(tried), list(tried.values()))
        promise[list(tried)] = -np.inf
        chosen = int(promise.argmax())
        tried[chosen] = gain(chosen)
    return tried


def best(tried: dict[int, float]) -> int:
    """The row with the highest gain. Of equals, the first that was tried."""
    return max(tried, key=tried.__getitem__)


def _expected_improvement(points: Array, seen: list[int], gains: list[float]) -> Array:
    from scipy.stats import norm, rankdata

    targets = norm.ppf((rankdata(gains) - 0.5) / len(gains))
    reach = np.sqrt(5) * np.linalg.norm(points[:, None] - points[seen], axis=-1) / _LENGTH_SCALE
    kernel = (1 + reach + reach**2 / 3) * np.exp(-reach)  # Matérn 5/2
    influence = np.linalg.solve(kernel[seen] + _NOISE * np.eye(len(seen)), kernel.T).T
    lead = influence @ targets - targets.max()
    spread = np.sqrt(np.maximum(1 - (influence * kernel).sum(1), 1e-12))
    return np.asarray(lead * norm.cdf(lead / spread) + spread * norm.pdf(lead / spread))
