"""A classifier's accuracy on new text, estimated from its confidence, and from a few labels if there are any."""

import math

import numpy as np

from registry.tasks.bootstrap import Estimate
from registry.values.lineage import Profile
from registry.weights.tensor import Array


def estimated_accuracy(before: Profile, after: Profile) -> Estimate:
    """The range is the sampling error of both samples, widened by what confidence may misjudge.

    It allows for half of the change, and for twice the fall: a model can stay sure of answers that have become wrong.
    """
    assert before.accuracy is not None
    change = after.confidence - before.confidence
    right = min(max(before.accuracy, 5), 95)
    noise = 1.96 * math.sqrt(right * (100 - right) * (1 / before.rows + 1 / after.rows))
    changes = (change, min(change / 2, 2 * change) - noise, change + abs(change) / 2 + noise)
    return Estimate(*(min(max(before.accuracy + each, 0), 100) for each in changes))


def prediction_powered(sure: Array, own: Array, right: Array) -> Estimate:
    """The mean confidence on all rows, corrected by a random few: their `own`, and whether they were `right`.

    This is prediction-powered inference (Angelopoulos and others, 2023). Confidence counts by the slope at which it
    predicts being right, so where it predicts nothing the labels stand alone.
    """
    count = len(right)
    slope = float(np.clip(np.cov(own, right)[0, 1] / (own.var(ddof=1) + 1e-9), 0, 1.5))
    value = float(np.clip(right.mean() + slope * (sure.mean() - own.mean()), 0, 1))
    # Two right and two wrong rows are assumed beyond those seen, or a flawless few would leave no doubt.
    centre = (count * value + 2) / (count + 4)
    errors = ((right - slope * own).var() * count + 1) / (count + 2)
    reach = 1.96 * math.sqrt(errors / count + slope**2 * sure.var() / len(sure))
    return Estimate(100 * value, 100 * max(min(centre - reach, value), 0), 100 * min(max(centre + reach, value), 1))


def is_fair_sample(sure: Array, own: Array) -> bool:
    """Whether some rows are about as hard as all of them, which rows that were picked as doubtful are not."""
    return bool(abs(own.mean() - sure.mean()) <= 3.5 * sure.std() * math.sqrt(1 / len(own) + 1 / len(sure)) + 1e-6)
