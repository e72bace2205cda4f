"""How often a backtest's rule picks a loser or misses a real gain, on simulated series whose truth is known."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from registry.tasks.bootstrap import Draws
from registry.tasks.comparison import PROMISING, outcome, over_periods
from registry.values.display import table

_SERIES = 2000
_OPTIONS = 6
_MEAN = -1.0
_SPREAD = 1.5
"""Of an option's true gain over the standing one, in points: most merges lose."""
_SCATTER = 1.5
_TEST_NOISE = 1.5
_VALIDATION_NOISE = 2.2
"""How a gain varies between periods, and the error of measuring it on some hundred rows."""
_REAL = 1.0


def decision(work: Path) -> Iterator[str]:
    """The best option on validation splits is put to each rule. Regret is what the choice loses to the best one."""
    rules: dict[str, Callable[[Sequence[Draws]], bool]] = {"95%, and worse in no period": _worse_in_no_period}
    rules |= {f"margin {margin}": partial(_confirmed, margin=margin) for margin in (0, PROMISING, 1.3, 1.96)}
    rows = []
    for periods in (3, 6, 24):
        series = list(_simulated(periods))
        best = np.array([best for best, _, _ in series])
        for name, rule in rules.items():
            chosen = np.array([truth * rule(gains) for _, truth, gains in series])
            missed = np.mean(chosen[best >= _REAL] <= 0)
            rows.append((periods, name, f"{np.mean(chosen < 0):.1%}", f"{missed:.1%}", f"{np.mean(best - chosen):.2f}"))
    header = ("hidden periods", "rule", "picks a loser", f"misses a gain of {_REAL:g} or more", "regret")
    yield from table(header, rows).splitlines()


def _simulated(periods: int) -> Iterator[tuple[float, float, list[Draws]]]:
    """For each series: the best true gain, the favourite's, and the favourite's measured gain in each period."""
    random = np.random.default_rng(periods)
    for _ in range(_SERIES):
        truth = np.append(0, random.normal(_MEAN, _SPREAD, _OPTIONS))
        varies = np.arange(len(truth)) > 0
        local = truth + varies * random.normal(0, _SCATTER, (periods, len(truth)))
        favourite = (local + varies * random.normal(0, _VALIDATION_NOISE, local.shape)).mean(0).argmax()
        measured = local[:, favourite] + random.normal(0, _TEST_NOISE, periods)
        gains = [value + np.append(0, random.normal(0, _TEST_NOISE, 200)) for value in measured]
        yield float(truth.max()), float(truth[favourite]), gains


def _confirmed(gains: Sequence[Draws], margin: float) -> bool:
    return outcome(over_periods(gains), margin) == "better"


def _worse_in_no_period(gains: Sequence[Draws]) -> bool:
    draws = np.array(gains)[:, 1:]
    return bool(np.percentile(draws.mean(0), 2.5) > 0 and np.percentile(draws, 97.5, axis=1).min() >= 0)
