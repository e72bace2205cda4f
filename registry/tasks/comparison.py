"""Better, worse or too close to tell: the one rule behind the gate, backtests, tuning, tried sums and the report."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Literal

import numpy as np

from registry.tasks.bootstrap import RESAMPLES, Draws
from registry.weights.tensor import Array

Outcome = Literal["better", "worse", "close"]
CLEAR = 1.96
"""The margin at which a 95% interval leaves zero out. A claim needs this one."""
LIKELY = 1.5
"""The margin at which a model that is served, or would be, gives way."""
PROMISING = 0.75
"""The margin for a backtest's choice. It picks a loser in under a tenth of short series: see `ONLY=decision`."""
_NORMAL = np.array([NormalDist().inv_cdf((number + 0.5) / RESAMPLES) for number in range(RESAMPLES)])


def outcome(gain: Draws, margin: float = CLEAR) -> Outcome:
    """What a gain shows, at a margin in standard errors.

    The draws beyond zero are counted, since a perplexity's have a long tail that inflates their standard error.
    """
    doubt = NormalDist().cdf(-margin)
    if gain[0] > 0 and np.mean(gain[1:] <= 0) < doubt:
        return "better"
    return "worse" if gain[0] < 0 and np.mean(gain[1:] >= 0) < doubt else "close"


def normal_draws(value: float, standard_error: float) -> Draws:
    """The draws of a value whose error is normal."""
    return np.append(value, value + standard_error * _NORMAL)


def mean_draws(gains: Array) -> Draws:
    """The draws of the mean of some rows' gains."""
    return normal_draws(float(gains.mean()), float(gains.std()) / math.sqrt(len(gains)))


def over_periods(gains: Sequence[Draws]) -> Draws:
    """The draws of the mean gain over some periods: from the noise of their rows, or from their scatter if larger."""
    mean: Draws = np.mean(gains, axis=0)
    scatter = np.std([gain[0] for gain in gains], ddof=1) / math.sqrt(len(gains)) if len(gains) > 1 else 0
    return normal_draws(mean[0], scatter) if scatter > mean[1:].std() else mean
