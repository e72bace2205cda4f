"""Derive a compact form of each dense vector, and make it current if its score holds."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

from tqdm import tqdm

from pipelines.data.samples import Sample
from pipelines.scoring.series import SeriesScorer, Terms, alone
from registry.backend import Backend
from registry.data.history import unseen
from registry.data.sampling import ANY_TIME, is_held_out, rows_by_date, sampled
from registry.data.sources import Source
from registry.errors import InputError, WeightsError, some, warn
from registry.operations.register import Newcomer, register
from registry.planning.rules import term
from registry.tasks.bootstrap import Estimate
from registry.values.display import LEAST_TO_COMPARE, Result
from registry.values.index import Index
from registry.values.version import Version, now
from registry.weights import compact
from registry.weights.ingest.draft import Draft


@dataclass(frozen=True)
class CompactedPeriod:
    """One vector, made compact. Losses are in percent of the exact score."""

    period: str
    version: int | None
    share: float
    """The compact form's size, as a share of the exact vector's."""
    rows: int
    exact: float
    compact: float
    loss: Estimate
    loss_in_a_sum: Estimate | None
    """The loss at the midpoint with the period before. The errors of a sum's terms add up."""
    current: bool


@dataclass(frozen=True, repr=False)
class Compaction(Result):
    """What `compact` did for each period."""

    metric: str
    periods: Sequence[CompactedPeriod]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def records(self) -> list[dict[str, Any]]:
        return [
            asdict(o) | {"loss": o.loss[0], "loss_in_a_sum": o.loss_in_a_sum and o.loss_in_a_sum[0]}
            for o in self.periods
        ]

    def shown(self) -> list[dict[str, Any]]:
        return [
            {"period": o.period, "version": o.version, "size": f"{o.share:.1%}", "rows": o.rows}
            | {self.metric: f"{o.exact:.2f}", "compact": f"{o.compact:.2f}", "loss, %": o.loss}
            | {"in a sum": o.loss_in_a_sum, "status": "current" if o.current else "staged"}
            for o in self.periods
        ]

    def notes(self) -> list[str]:
        notes = []
        if any(period.current for period in self.periods):
            notes.append("The exact vectors are kept: `tvec retire` and `tvec gc` free their space.")
        if staged := [period.period for period in self.periods if not period.current]:
            notes.append(f"The score did not hold for {some(staged)}. Try a larger size.")
        return notes


def compact_series(
    backend: Backend, study: SeriesScorer, source: Source, size: float, tolerance: float, most: int
) -> Compaction:
    """Make each dense vector compact, and measure it on its own period's rows. Rows without a date count for all."""
    backend.location.check_writable()
    if not 0 < size < 1 or not tolerance >= 0:
        raise InputError(
            "The size is a share between 0 and 1, such as 0.1, and the tolerance a percentage, such as 0.5."
        )
    dense = [version for version in study.vectors if compact.is_dense(study.scorer.objects.open(version.vector))]
    if not dense:
        raise InputError(f"{study.vectors[0].name} has no dense vector: LoRA and compact ones are small already.")
    samples = _samples(study, dense, source, most)
    outcomes = []
    before = None
    for exact in tqdm(
        [version for version in dense if version.period in samples], "Compacting", leave=False, disable=None
    ):
        try:
            draft = study.scorer.objects.keep(compact.compacted(study.scorer.objects.open(exact.vector), size))
        except WeightsError as error:
            raise InputError(f"{exact.period} cannot be made that small. {error}") from None
        own = {name: value for name, value in exact.lineage.items() if name not in ("job", "registered", "staged")}
        small = exact.but(vector=draft.manifest.id, created=now(), lineage=own | {"compact_of": exact.vector})
        outcome = _tried(backend, study, (exact, small), draft, before, samples[exact.period], tolerance)
        outcomes.append(outcome)
        before = (exact, small if outcome.current else exact)
    return Compaction(study.metric.name, outcomes)


def _tried(
    backend: Backend,
    study: SeriesScorer,
    pair: tuple[Version, Version],
    draft: Draft,
    before: tuple[Version, Version] | None,
    sample: Sample,
    tolerance: float,
) -> CompactedPeriod:
    def compared(exact: Terms, small: Terms) -> tuple[float, float, Estimate]:
        old, new = study.draws([(exact, sample), (small, sample)])
        return float(old[0]), float(new[0]), Estimate.of(100 * study.metric.sign * (old - new) / (old[0] or 1))

    old, new, loss = compared(*map(alone, pair))
    sums = [[term(a, 0.5), term(b, 0.5)] for a, b in zip(before, pair, strict=True)] if before else []
    in_a_sum = compared(*sums)[2] if sums and study.can_build(sums[0]) else None
    holds = max(loss.value, in_a_sum.value if in_a_sum else 0) <= tolerance

    def in_service(index: Index) -> Index:
        """The compact form takes over only if the exact one still serves."""
        exact, small = map(index.find, pair)
        return index.with_versions([small.but(current=True)] if holds and small and exact and exact.current else [])

    arrival = Newcomer(pair[1].but(number=None, current=False), draft, live=False)
    (version,) = register(backend.location, [arrival], compact.CODEC, in_service)
    blobs = [backend.objects.open(each.vector).manifest.blob for each in pair]
    share = blobs[1].size / blobs[0].size if blobs[0] and blobs[1] else 1
    rows = len(sample.rows)
    return CompactedPeriod(version.period, version.number, share, rows, old, new, loss, in_a_sum, version.current)


def _samples(study: SeriesScorer, versions: Sequence[Version], source: Source, most: int) -> dict[str, Sample]:
    """Each period's rows that no vector was trained on. Too few are added to from the other periods."""
    # Where the rows are not on record, those that our own split would have trained on are passed over.
    unrecorded = [version.span for version in study.history.unrecorded(study.vectors)]
    dated = {}
    samples = {}
    for date, found in rows_by_date(study.reader(source)).items():
        doubtful = any(span.contains(date) for span in unrecorded)
        dated[date] = [row for row in unseen(found, study.seen) if not doubtful or is_held_out(row["text"])]
    others = sampled(chain.from_iterable(dated.values()), 2 * LEAST_TO_COMPARE)
    for version in versions:
        own = (rows for date, rows in dated.items() if date == ANY_TIME or version.span.contains(date))
        if 0 < len(rows := sampled(chain.from_iterable(own), most)) < LEAST_TO_COMPARE:
            rows = sampled([*rows, *others])
        if len(rows) >= LEAST_TO_COMPARE:
            samples[version.period] = Sample(rows)
    if not samples:
        raise InputError(
            f"{source.data.origin} has {LEAST_TO_COMPARE} rows for none of {some(v.period for v in versions)}, "
            "beside those that the vectors were trained on."
        )
    if thin := [version.period for version in versions if version.period not in samples]:
        warn(f"Left as they are, with under {LEAST_TO_COMPARE} rows to be measured on: {some(thin, 12)}.")
    return samples
