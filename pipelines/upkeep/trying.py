"""Try the default sums of a series that no trial speaks for yet."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from pipelines.evidence.backtest import measured
from pipelines.evidence.inputs import registered
from pipelines.evidence.sums import default_sums, tried
from pipelines.project.record import settings_source
from pipelines.tracking import record_evidence
from pipelines.upkeep.series import Upkeep
from registry.history import unseen
from registry.planning.query import Query
from registry.tasks.base import Row
from registry.values.evidence import Evidence
from registry.values.names import LM
from registry.values.version import Version


def try_sums(upkeep: Upkeep) -> None:
    """Record a trial of each. New `lm` vectors also give the other tasks of their domain and base an analogy."""
    if not upkeep.current:
        return
    for each in (upkeep, *_siblings(upkeep)):
        for evidence in _trials(each, upkeep):
            record_evidence(upkeep.backend, [evidence])


def _trials(upkeep: Upkeep, host: Upkeep) -> Iterator[Evidence]:
    """They are scored in the scratch folder of `host`, whose turn it is."""
    planner = upkeep.backend.planner(upkeep.history.index)
    choices = planner.choices(upkeep.query)
    records = planner.records(upkeep.series)
    done = {(e.method, e.measured) for e in records if isinstance(e, Evidence) and e.scope == "sum"}
    study = cache(lambda: replace(registered(upkeep.backend, upkeep.query), scorer=host.scorer))

    def held_out(version: Version) -> list[Row]:
        return unseen(upkeep.splits.rows(version.period, "test", "validation"), study().seen)

    for wanted in default_sums(choices.vectors, choices.lm):
        key = (wanted.method, measured(wanted.used))
        if key in done or all(upkeep.rows_of(version.period).empty for version in wanted.judged_on):
            continue
        done.add(key)
        if evidence := tried(study(), wanted, held_out):
            yield evidence


def _siblings(upkeep: Upkeep) -> Iterator[Upkeep]:
    own = upkeep.series
    index = upkeep.history.index
    for number, (series, versions) in enumerate(index.series.items() if own.task == LM else ()):
        is_sibling = series != own and not series.variant and (series.domain, series.base) == (own.domain, own.base)
        if is_sibling and index.current(series) and settings_source(versions).origin.parameters:
            query = Query(series.task, domain=series.domain, base=series.base)
            yield Upkeep.of(upkeep.backend, query, upkeep.folder / f"sibling-{number}")
