"""Estimate from raw text whether the served model has gone stale."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date

import numpy as np
from tqdm import tqdm

from pipelines.data.periods import anchor_of, period_of
from pipelines.data.samples import Sample, Splits
from pipelines.evidence.check_result import NOTABLE_DROP, Check, CheckedPeriod
from pipelines.evidence.estimates import estimated_accuracy, is_fair_sample, prediction_powered
from pipelines.evidence.results import CHOSEN, OWN, BacktestDetails
from pipelines.evidence.to_label import rows_with, worth_labelling
from pipelines.scoring.profile import clear_changes, profile_of, text_distance, words_in
from pipelines.scoring.series import SeriesScorer
from registry.data.history import unseen
from registry.data.sampling import all_rows, is_held_out, rows_by_date, sampled
from registry.data.sources import Source
from registry.errors import InputError, some, warn
from registry.planning.planner import Planner
from registry.planning.query import Query
from registry.tasks.base import Kind, Row
from registry.tasks.bootstrap import Estimate, decimals
from registry.tasks.labelled import Labelled, correct, tally
from registry.values.display import LEAST_TO_COMPARE
from registry.values.evidence import Evidence
from registry.values.lineage import Profile
from registry.values.period import Period
from registry.values.plan import Plan

_LEAST_LABELLED = 10
NOTABLE_MOVE = 0.2
_ROWS_TO_COMPARE_WITH = 100


@dataclass
class Checker:
    """Compares new text with the model's own held-out rows, with what training recorded of them, or with others."""

    planner: Planner
    query: Query
    study: SeriesScorer
    kept: Splits
    """The splits of the series' kept rows."""
    max_drop: float | None = None
    most: int = 1000
    reference: Source | None = None

    def check(self, texts: Mapping[Period, Sequence[Row]]) -> Check:
        """Check each period's rows, of which some may have labels."""
        metric = self.study.kind.checked_by
        series = self.study.vectors[0].series
        check_max_drop(self.max_drop, self.study.kind)
        known = self.reference and Sample(_reference_rows(self.study, self.reference, self.most))
        readings = [
            self._reading(p, rows, known)
            for p, rows in tqdm(texts.items(), "Checking", leave=False, delay=1, disable=None)
        ]
        evidence = [*self.planner.evidence(series), *self.planner.evidence(series, lapsed=True)]
        return Check(series.task, metric, readings, self.max_drop, labels_bought(evidence))

    def to_label(self, source: Source, texts: Mapping[Period, Sequence[Row]], count: int) -> list[dict[str, object]]:
        """The source's rows whose labels would teach most."""
        study = self.study
        raw: list[str] = []
        sure: list[float] = []
        if not isinstance(study.kind, Labelled):
            raise InputError("Only a classifier has rows to label. Leave out --to-label.")
        for period, rows in texts.items():
            if fresh := sampled(
                unseen([row for row in rows if "label" not in row], study.seen), max(self.most, 4 * count)
            ):
                raw += [row["text"] for row in fresh]
                sure += study.kind.confidence(study.logits(self._plan(period).terms, Sample(fresh))).tolist()
        order = np.random.default_rng(0).permutation(len(raw))
        return rows_with(source, worth_labelling([raw[number] for number in order], np.array(sure)[order], count))

    def _plan(self, period: Period) -> Plan:
        return self.planner.plan(replace(self.query, period=period))

    def _reading(self, period: Period, rows: Sequence[Row], reference: Sample | None) -> CheckedPeriod:
        study = self.study
        plan = self._plan(period)
        metric = study.kind.checked_by
        fresh = unseen(rows, study.seen)
        chosen = sampled(fresh if len(fresh) >= LEAST_TO_COMPARE else rows, self.most)
        sample = Sample(chosen).texts()
        answered = Sample([row for row in chosen if (study.kind.answer or "text") in row])
        known = reference or self._held_out(plan)
        lead = study.history.versions(plan)[0]
        stored = study.history.profiles(plan, 1)
        if not (known or stored or (metric == "perplexity" and lead.score)):
            raise InputError(
                f"The vector for {lead.period} has no record of its own period's text. Give some rows of that "
                f"time{', with their labels,' if metric == 'accuracy' else ''} with --reference."
            )
        moved = text_distance(known.rows, sample.rows) if known else None
        reading = CheckedPeriod(
            period=period.name,
            rows=len(sample.rows),
            model=plan.terms[0].period if len(plan.terms) == 1 else plan.formula.removeprefix("base + "),
            text_moved=moved,
            moved_words=_moved_words(known, sample) if known else {},
        )
        if metric == "accuracy":
            before = profile_of(study, plan.terms, [known]) if known else stored[0]
            after = profile_of(study, plan.terms, [sample], before.temperature)
            estimate, labelled = self._accuracy(plan, before, after, sample, [row for row in fresh if "label" in row])
            shares = dict.fromkeys(after.shares, 0.0)
            for label in before.shares:
                name = study.changes.name(label)
                shares[name] = shares.get(name, 0) + before.shares[label]
            reading = replace(
                reading,
                reference=before.accuracy,
                estimate=estimate,
                drop=(before.accuracy or 0) - estimate.value,
                labelled=labelled,
                shares=after.shares,
                labels_moved=sum(abs(share - shares[label]) for label, share in after.shares.items()) / 2,
                moved_labels=_moved(shares, before.rows, after.shares, after.rows, 3),
            )
        elif metric == "perplexity" and len(answered.rows) >= LEAST_TO_COMPARE:
            then = study.scores([(plan.terms, known)])[0] if known else lead.score or 1
            estimate = Estimate.of(study.draws([(plan.terms, answered)])[0])
            reading = replace(reading, reference=then, estimate=estimate, drop=100 * (estimate.value / then - 1))
        limit = NOTABLE_DROP if self.max_drop is None else self.max_drop
        return replace(reading, advice=_advice(period, reading.drop, moved, limit, metric))

    def _held_out(self, plan: Plan) -> Sample | None:
        """The kept, held-out rows of a plan's largest term. Few are added to from the periods that it descends from."""
        history = self.study.history
        rows: list[Row] = []
        for version in history.index.ancestry(history.versions(plan)[:1]):
            if len(rows) < _ROWS_TO_COMPARE_WITH and not version.origin.amended:
                rows += unseen(self.kept.rows(version.period, "validation", "test"), self.study.seen)
        return Sample(sampled(rows, self.most)) if len(rows) >= LEAST_TO_COMPARE else None

    def _accuracy(
        self, plan: Plan, before: Profile, after: Profile, raw: Sample, rows: Sequence[Row]
    ) -> tuple[Estimate, int]:
        """The estimate, and the number of labelled rows that went into it."""
        study = self.study
        kind = self.study.kind
        blind = estimated_accuracy(before, after)
        assert isinstance(kind, Labelled)
        if len(rows := sampled(rows, self.most)) < _LEAST_LABELLED:
            return blind, 0
        everything, own = (study.logits(plan.terms, sample) for sample in (raw, Sample(rows).texts()))
        right = correct(tally(kind.truth(study.labels(plan.terms), rows), kind.chosen(own))).astype(float)
        everything, own = (kind.confidence(logits / before.temperature) for logits in (everything, own))
        # Of the rows that `--to-label` wrote, only the held-out ones are random.
        for places in (np.arange(len(rows)), np.flatnonzero([is_held_out(row["text"]) for row in rows])):
            if len(places) >= _LEAST_LABELLED and is_fair_sample(everything, own[places]):
                found = prediction_powered(everything, own[places], right[places])
                if blind.low <= found.value <= blind.high and blind.high - blind.low < found.high - found.low:
                    found = found._replace(low=max(found.low, blind.low), high=min(found.high, blind.high))
                return found, len(places)
        warn("The labelled rows are easier or harder than the others, so the estimate does without them.")
        return blind, 0


def _moved_words(before: Sample, after: Sample) -> dict[str, float]:
    """The words of the new text whose shares of the texts have changed most."""
    old, new = (Counter(word for row in sample.rows for word in words_in(row["text"])) for sample in (before, after))
    earlier = {word: 100 * max(old[word], 1) / len(before.rows) for word in new}
    later = {word: 100 * count / len(after.rows) for word, count in new.items()}
    return _moved(earlier, len(before.rows), later, len(after.rows), 4)


def check_max_drop(max_drop: float | None, kind: Kind) -> None:
    """Refuse a limit that nothing could be held to."""
    if max_drop is not None and not (kind.checked_by and max_drop >= 0):
        raise InputError(
            "--max-drop takes 0 or more, for a classifier or a language model. A summary's score cannot be estimated."
        )


def _moved(
    before: Mapping[str, float], earlier: int, after: Mapping[str, float], later: int, errors: float
) -> dict[str, float]:
    """The ten clearest changes."""
    return dict(list(clear_changes(before, earlier, after, later, errors).items())[:10])


def labels_bought(evidence: Sequence[Evidence]) -> str | None:
    """What training on a period's own labels gained over resolving it from earlier ones, in the newest backtest."""
    found = max(
        (e for e in evidence if e.scope == "future" and e.has_enough_rows), key=lambda e: e.created, default=None
    )
    details = BacktestDetails.of(found)
    if not (found and (own := details.row(OWN)) and (chosen := details.row(CHOSEN))):
        return None
    return (
        f"In the backtest, training on a period's own rows gained {decimals(own.gain.value - chosen.gain.value)} in "
        f"{found.metric} over the resolved model, and {own.gain} over the closest vector."
    )


def _advice(period: Period, drop: float | None, moved: float | None, limit: float, metric: str | None) -> str:
    if drop is not None and drop > limit:
        return f"Stale: {'label' if metric == 'accuracy' else 'collect'} some rows of {period}, and train."
    if moved and moved > NOTABLE_MOVE:
        is_measured = metric == "perplexity" and drop is not None
        return "Nothing." if is_measured else "The text has moved: label some rows, and run `tvec score`."
    return "Nothing."


def texts_by_period(study: SeriesScorer, source: Source, by: str) -> dict[Period, list[Row]]:
    """The distinct texts of each period, with the labels that they have. Rows of a table without dates are today's."""
    reader = study.reader(source, optional=True)
    dated = rows_by_date(reader, Period.parse(date.today()))
    found = defaultdict[Period, list[Row]](list)
    for day, rows in dated.items():
        period = period_of(by, anchor_of(day).start, study.vectors[0].span.start.year)
        found[period if period.contains(anchor_of(day)) else day] += rows
    grouped = {period: sampled(sorted(rows, key=lambda row: "label" in row)) for period, rows in found.items()}
    if thin := [period for period in sorted(grouped) if len(grouped[period]) < LEAST_TO_COMPARE]:
        if len(thin) == len(grouped):
            raise InputError(
                f"No period of {source.data.origin} has {LEAST_TO_COMPARE} texts. Add some, "
                f"or choose longer periods with --by."
            )
        warn(f"Left out, with under {LEAST_TO_COMPARE} texts: {some(thin, 12)}.")
    return {period: grouped[period] for period in sorted(grouped) if period not in thin}


def _reference_rows(study: SeriesScorer, source: Source, most: int) -> list[Row]:
    rows = sampled(all_rows(study.reader(source, optional=not study.kind.checked_by)), most)
    if len(rows) < LEAST_TO_COMPARE:
        raise InputError(f"The reference has {len(rows)} usable rows, and needs at least {LEAST_TO_COMPARE}.")
    return list(rows)
