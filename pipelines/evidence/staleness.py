"""Estimate from raw text whether a model has gone stale.

A classifier's estimated accuracy is its accuracy on its own period, plus the change in its mean calibrated confidence.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from datetime import date
from typing import Any

from tqdm import tqdm

from pipelines.data.periods import length_of, period_of
from pipelines.data.samples import Sample
from pipelines.evidence.inputs import labels_of
from pipelines.evidence.results import CHOSEN, OWN, BacktestDetails
from pipelines.scoring.profile import profile_of, text_distance
from pipelines.scoring.series import SeriesScorer, alone
from registry.backend import Backend
from registry.errors import InputError, some, warn
from registry.planning.query import Query
from registry.rows.reader import Reader
from registry.rows.sampling import all_rows, rows_by_date, sampled
from registry.rows.sources import Source
from registry.tasks.base import Row
from registry.tasks.bootstrap import Estimate, decimals
from registry.values.display import Result
from registry.values.evidence import Evidence
from registry.values.lineage import Profile
from registry.values.period import Period

LEAST_ROWS = 20
NOTABLE_DROP = 3.0
"""In points of accuracy, or percent of perplexity. The advice changes here, unless a limit is given."""
NOTABLE_MOVE = 0.2
_BLIND_SPOT = (
    "This reads no labels, so it cannot see a change in what they mean. Score some labelled rows now and then."
)


@dataclass(frozen=True)
class CheckedPeriod:
    """How one period's text compares with the model's own."""

    period: str
    rows: int
    model: str
    """The period of the vector that was checked, or the formula of the plan."""
    text_moved: float
    """The distance between the mean texts.

    It is 0 for the same text, and 1 if they lie as far apart as single texts do.
    """
    labels_moved: float | None
    """The share of answers, in percent, that would have to change to restore the labels' shares."""
    shares: dict[str, float]
    reference: float | None
    """The model's score on its own period."""
    estimate: Estimate | None
    drop: float | None
    """Points of accuracy lost, or percent of perplexity gained."""
    advice: str


@dataclass(frozen=True, repr=False)
class Check(Result):
    """For each period of some raw text: how far it has moved, the estimated score, and what to do."""

    task: str
    metric: str | None
    """`accuracy`, which is estimated; `perplexity`, which is measured; or None, for summaries."""
    periods: Sequence[CheckedPeriod]
    max_drop: float | None
    labels_bought: str | None
    """What a period's own labels gained in the backtest, if there is one."""

    @property
    def stale(self) -> bool:
        """Whether any period's drop is over `max_drop`, or over 3 if none was given."""
        limit = NOTABLE_DROP if self.max_drop is None else self.max_drop
        return any(reading.drop is not None and reading.drop > limit for reading in self.periods)

    def to_dict(self) -> dict[str, Any]:
        periods = [asdict(r) | {"estimate": r.estimate and r.estimate._asdict()} for r in self.periods]
        return asdict(self) | {"periods": periods, "stale": self.stale}

    def records(self) -> list[dict[str, Any]]:
        return [
            {name: value for name, value in asdict(reading).items() if name != "shares"}
            | dict(zip(("estimate", "low", "high"), reading.estimate or [None] * 3, strict=True))
            for reading in self.periods
        ]

    def shown(self) -> list[dict[str, Any]]:
        return [
            {
                "period": r.period,
                "rows": r.rows,
                "model": r.model,
                "text moved": f"{r.text_moved:.2f}",
                "labels moved": None if r.labels_moved is None else f"{r.labels_moved:.0f}%",
                f"{self.metric or 'score'} then": None if r.reference is None else decimals(r.reference),
                "estimated now": r.estimate,
                "what to do": r.advice,
            }
            for r in self.periods
        ]

    def notes(self) -> list[str]:
        return list(filter(None, [self.labels_bought, _BLIND_SPOT if self.metric == "accuracy" else None]))


def check(
    backend: Backend, query: Query, study: SeriesScorer, source: Source, reference: Source | None, by: str | None,
    max_drop: float | None, most: int,
) -> Check:  # fmt: skip
    """Compare each period of the text with what training recorded, or with the rows of `reference`."""
    metric = study.kind.checked_by
    if max_drop is not None and not (metric and max_drop >= 0):
        raise InputError(
            "--max-drop takes 0 or more, for a classifier or a language model. A summary's score cannot be estimated."
        )
    planner, readings = backend.planner(), []
    known = reference and _reference_rows(study, reference, most)
    for period, rows in tqdm(
        _by_period(source, by or length_of(study.vectors.newest.span), most).items(), "Checking", leave=False
    ):
        plan = planner.plan(replace(query, period=period))
        if known:
            terms, model = plan.terms, plan.formula.removeprefix("base + ")
            before, then = profile_of(study, terms, [Sample(known)]), None
        else:
            # What training recorded is of one vector, so the plan's largest stands for it.
            largest = max((term for term in plan.terms if term.task == plan.task), key=lambda term: term.weight)
            version = next(version for version in study.vectors if version.period == largest.period)
            if not version.origin.profile:
                raise InputError(
                    f"The vector for {version.period} has no record of its own period's text. Give some rows of that "
                    f"time{', with their labels,' * (metric == 'accuracy')} with --reference."
                )
            terms, model = tuple(alone(version)), version.period
            before, then = version.origin.profile, version.score
        after = profile_of(study, terms, [Sample(rows)], before.temperature)
        estimate = drop = None
        if metric == "accuracy":
            then, estimate = before.accuracy, estimated_accuracy(before, after)
            drop = (then or 0) - estimate.value
        elif metric == "perplexity":
            then = study.scores([(terms, Sample(known))])[0] if known else then
            estimate = Estimate.of(study.draws([(terms, Sample(rows))])[0])
            drop = 100 * (estimate.value / then - 1) if then else None
        moved = text_distance(before, after)
        shift = (
            sum(abs(after.shares[name] - share) for name, share in before.shares.items()) / 2 if before.shares else None
        )
        advice = _advice(period, drop, moved, NOTABLE_DROP if max_drop is None else max_drop, metric)
        readings.append(
            CheckedPeriod(
                period.name,
                len(rows),
                model,
                moved,
                shift,
                after.shares,
                then if metric else None,
                estimate,
                drop,
                advice,
            )
        )
    evidence = [*planner.evidence(study.vectors[0].series), *planner.evidence(study.vectors[0].series, lapsed=True)]
    return Check(study.vectors[0].task, metric, readings, max_drop, labels_bought(evidence))


def estimated_accuracy(before: Profile, after: Profile) -> Estimate:
    """The range is the sampling error of both samples, widened by what confidence may misjudge.

    It allows for half of the change, and for twice the fall: a model can stay sure of answers that have become wrong.
    """
    assert before.accuracy is not None
    change, right = after.confidence - before.confidence, min(max(before.accuracy, 5), 95)
    noise = 1.96 * math.sqrt(right * (100 - right) * (1 / before.rows + 1 / after.rows))
    changes = (change, min(change / 2, 2 * change) - noise, change + abs(change) / 2 + noise)
    return Estimate(*(min(max(before.accuracy + each, 0), 100) for each in changes))


def labels_bought(evidence: Sequence[Evidence]) -> str | None:
    """What training on a period's own labels gained over resolving it from earlier ones, in the newest backtest."""
    found = max((e for e in evidence if e.scope == "future"), key=lambda e: e.created, default=None)
    details = BacktestDetails.of(found)
    if not (found and (own := details.row(OWN)) and (chosen := details.row(CHOSEN))):
        return None
    return (
        f"In the backtest, training on a period's own rows gained {decimals(own.gain.value - chosen.gain.value)} in "
        f"{found.metric} over the resolved model, and {own.gain} over the closest vector."
    )


def _advice(period: Period, drop: float | None, moved: float, limit: float, metric: str | None) -> str:
    if drop is not None and drop > limit:
        return f"Stale: {'label' if metric == 'accuracy' else 'collect'} some rows of {period}, and train."
    if moved > NOTABLE_MOVE:
        return "The text has moved: label some rows, and run `tvec score`." if metric != "perplexity" else "Nothing."
    return "Nothing."


def _by_period(source: Source, by: str, most: int) -> dict[Period, list[Row]]:
    """Up to `most` distinct texts of each period, at random. Rows of a table without dates are today's."""
    dated, found = rows_by_date(Reader(source), Period.parse(date.today())), defaultdict[Period, list[Row]](list)
    for day, rows in dated.items():
        period = period_of(by, day.start, next(iter(dated)).start.year)
        found[period if period.contains(day) else day] += rows
    grouped = {period: sampled(rows, max(most, LEAST_ROWS)) for period, rows in found.items()}
    if thin := [period for period in sorted(grouped) if len(grouped[period]) < LEAST_ROWS]:
        if len(thin) == len(grouped):
            raise InputError(
                f"No period of {source.data.origin} has {LEAST_ROWS} texts. Add some, or choose "
                f"longer periods with --by."
            )
        warn(f"Left out, with under {LEAST_ROWS} texts: {some(thin, 12)}.")
    return {p: grouped[p][:most] for p in sorted(grouped) if p not in thin}


def _reference_rows(study: SeriesScorer, source: Source, most: int) -> list[Row]:
    rows = sampled(all_rows(study.kind.reader(source, labels_of(study)) if study.spec.labels else Reader(source)), most)
    if len(rows) < LEAST_ROWS:
        raise InputError(f"The reference has {len(rows)} usable rows, and needs at least {LEAST_ROWS}.")
    return list(rows)
