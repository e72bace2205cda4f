"""Try the default sums of a series that no trial speaks for yet."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from pipelines.evidence.backtest import measured
from pipelines.evidence.inputs import registered
from pipelines.evidence.sums import default_sums, tried
from pipelines.project.record import settings_source
from pipelines.series.opened import OpenSeries
from pipelines.series.opening import looking_at
from pipelines.training.tracking import record_evidence
from registry.data.history import unseen
from registry.planning.query import Query
from registry.tasks.base import Row
from registry.values.evidence import Evidence
from registry.values.names import LM
from registry.values.version import Version


def try_sums(series: OpenSeries) -> None:
    """Record a trial of each. New `lm` vectors also give the other tasks of their domain and base an analogy."""
    if not series.current:
        return
    for evidence in _trials(series, series):
        record_evidence(series.backend, [evidence])
    for query in _siblings(series):
        with looking_at(series.backend, query) as sibling:
            for evidence in _trials(sibling, series):
                record_evidence(series.backend, [evidence])


def _trials(series: OpenSeries, host: OpenSeries) -> Iterator[Evidence]:
    """They are scored in the scratch folder of `host`, whose turn it is."""
    planner = series.backend.planner(series.history.index)
    choices = planner.choices(series.query)
    records = planner.records(series.key)
    done = {(e.method, e.measured) for e in records if isinstance(e, Evidence) and e.scope == "sum"}
    study = cache(lambda: replace(registered(series.backend, series.query), scorer=host.scorer))

    def held_out(version: Version) -> list[Row]:
        return unseen(series.rows().splits.rows(version.period, "test", "validation"), study().seen)

    for wanted in default_sums(choices.vectors, choices.lm):
        key = (wanted.method, measured(wanted.used))
        if key in done or all(series.rows().of(version.period).empty for version in wanted.judged_on):
            continue
        done.add(key)
        if evidence := tried(study(), wanted, held_out):
            yield evidence


def _siblings(series: OpenSeries) -> Iterator[Query]:
    own = series.key
    index = series.history.index
    for other, versions in index.series.items() if own.task == LM else ():
        is_sibling = other != own and not other.variant and (other.domain, other.base) == (own.domain, own.base)
        if is_sibling and index.current(other) and settings_source(versions).origin.parameters:
            yield Query(other.task, domain=other.domain, base=other.base)
