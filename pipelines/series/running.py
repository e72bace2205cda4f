"""Run a series' steps until it is at rest. Each is entered in the journal first, and then the registry follows."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from pipelines.series.erasing import erase_forgotten
from pipelines.series.gate.candidate import Candidate
from pipelines.series.gate.comparing import Verdict
from pipelines.series.gate.looking import look, rows_after_giving_way
from pipelines.series.gate.trying import try_sums
from pipelines.series.journal.alerts import why_pinned
from pipelines.series.journal.entries import Called, Rested, Retired, Served, Trained
from pipelines.series.journal.following import exact_id
from pipelines.series.journal.steps import (
    Difference,
    Step,
    chain,
    is_blocked,
    last_tried,
    next_step,
    own_start,
    step_for,
)
from pipelines.series.journal.storage import OvertakenError
from pipelines.series.opened import OpenSeries
from pipelines.series.opening import catch_up, enter, follow
from pipelines.series.recognising import recognise
from pipelines.series.reporting.summary import UpdatedPeriod, UpdateReport
from pipelines.series.reporting.trend import keep_calibration, staleness
from pipelines.training.jobs import Job, Run
from pipelines.training.tracking import replay
from pipelines.training.trainer import Trainer
from registry.errors import StoreError, say, warn
from registry.operations.register import Newcomer
from registry.values.display import ranges
from registry.values.index import Index
from registry.values.lineage import Lineage, loss_curve
from registry.values.period import Period
from registry.values.timeline import Timeline
from registry.values.version import Version, now


def settle(series: OpenSeries, call: Called) -> list[UpdatedPeriod]:
    """Do all that the series needs, and say what was done."""
    erase_forgotten(series)
    recognise(series)
    enter(series, call)
    opening = series.history.index
    done = []
    while True:
        catch_up(series)
        follow(series)
        if not (step := next_step(series.state, series)):
            break
        with suppress(OvertakenError):  # A finished finetune is kept, so deciding again costs little.
            done.append(_run(series, step, opening))
    if any(step and step.action in ("train", "retrain") for step in done):
        series.scorer.prune()
        shutil.rmtree(series.scratch / "training", ignore_errors=True)
    try_sums(series)
    return list(filter(None, done))


def second_look(series: OpenSeries, period: str) -> UpdatedPeriod | None:
    """Look again at a period's versions, and say what changed, if another is live now."""
    series.journal.append(entry := look(series, period))
    if entry.verdict not in ("ahead", "behind"):
        return None
    live = series.state.periods[period].live
    version = series.version_of(live) if live else None
    status = "promoted" if live else "staged"
    return UpdatedPeriod.of(period, "restore", Difference(), status, version, reason=entry.note)


def rest(series: OpenSeries, table: str | None = None, repeats: Sequence[int] = ()) -> None:
    """Enter that a call has ended well."""
    series.kept.copy_if_due()
    keep_calibration(series)
    enter(series, *staleness(series))
    enter(series, Rested(table=table, repeats=tuple(repeats)))


def report_of(series: OpenSeries, steps: Sequence[UpdatedPeriod], **more: Any) -> UpdateReport:
    """What a call did, and what still needs a person."""
    return UpdateReport(series.key.task, steps, alerts=series.alerts(), **more)


def _run(series: OpenSeries, step: Step, opening: Index) -> UpdatedPeriod | None:
    period = step.period
    live = series.state.periods[period].live
    difference = series.difference(period, live)
    if step.action == "look":
        return second_look(series, period)
    if step.action in ("restore", "retire"):
        assert step.version
        vector = step.version.vector
        if step.action == "restore":
            series.journal.append(Served(period=period, vector=vector, trained=step.version.number))
        elif (
            series.state.is_sound(step.version)
            and not series.has(step.version)
            and series.state.call.command != "adopt"
        ):
            raise StoreError(
                f"The registry lacks the live version of {period}, whose rows are not kept here. Pull it or add it "
                f"again. To go on without it, run `tvec adopt {series.named}`."
            )
        else:
            retired = Retired(period=period, vector=vector, note="Too few of its rows are left.")
            series.journal.append(Served(period=period, vector=None), retired)
        status = "promoted" if step.action == "restore" else "retired"
        return UpdatedPeriod.of(period, step.action, difference, status, series.version_of(step.version))
    if step.action == "judge":
        assert step.version
        version = series.version_of(step.version)
        assert version
        trainer = series.trainer(series.rows())
        version, verdict = offer(series, trainer, version, step.version, None, opening)
        return UpdatedPeriod.judged("restore", difference, version, verdict)
    version, verdict = _train(series, step, opening)
    return UpdatedPeriod.judged("retrain" if live else "train", difference, version, verdict)


def _train(series: OpenSeries, step: Step, opening: Index) -> tuple[Version, Verdict]:
    state = series.state
    period = step.period
    reach = (step.version and step.version.reach) or None
    rows = series.rows(reach)
    trainer = series.trainer(rows)
    starts = chain(state) if series.task.chained else {}
    # A head learns nothing from a period whose latest rows the gate or a person has kept out.
    skipped = [name for name, version in starts.items() if last_tried(state, series, name) not in (version, None)]
    own = own_start(state, period)
    after = Timeline.of(filter(None, map(series.version_of, starts.values())))
    job = trainer.job(period, after=after, own=series.version_of(own) if own else None, skipped_by_head=skipped)
    if job.training.replay and job.parent and not (job.earlier or own):
        warn(f"`training.replay` does nothing for {period}, since no earlier period's rows are kept.")
    if (live := state.periods[period].live) and not trainer.is_waiting(job):
        say(f"Training {period} again: {_cause(series, step, live, job)}.")
    entry = entry_for(series, job, reach).model_copy(update={"outcome": "repair" if step.version else "live"})
    run, (version,) = trainer.finish(job)
    series.records.put(version, rows.record_of_job(job, series.history.seen(parents_of(series, job)), rows.splits))
    done = offer(series, trainer, version, entry, run, opening)
    trainer.discard(run)
    series.drafts.held.pop(version.vector, None)
    return done


def entry_for(series: OpenSeries, job: Job, reach: int | None = None) -> Trained:
    """What the journal will say of a job's version, but for its vector and the verdict."""
    length = len(series.state.entries)
    return Trained(
        period=job.period,
        vector="",
        parent=exact_id(job.parent, series.own),
        reach=reach or length,
        as_of=length,
        reads=tuple(sorted({*job.data, *job.earlier, *(job.head.by_period if job.head else ())})),
        partial=job.from_own_vector,
        outcome="live",
    )


def parents_of(series: OpenSeries, job: Job) -> list[Version]:
    """The registry's versions of the vector that a job starts from."""
    return [version for version in series.own.versions if job.parent in version.ids]


def offer(
    series: OpenSeries,
    trainer: Trainer,
    version: Version,
    entry: Trained,
    run: Run | None,
    opening: Index,
    objection: str | None = None,
) -> tuple[Version, Verdict]:
    """Put a version to the gate, enter the verdict, and register it. `opening` is the index as the call found it."""
    state = series.state
    period = version.period
    own = state.periods[period]
    rival = next((tenure.version.vector for tenure in own.line[:1] if tenure.version), None)
    batches = ranges(arrival.batch for arrival in own.arrivals if arrival.was_read_by(entry, [period]))
    version = version.noting(Lineage(replaces=_places_taken(series.current, version), rival=rival, batches=batches))
    candidate = Candidate(version, series.backend, trainer, series.scorer, series.history)
    if run:
        later = [name for name in state.in_order() if Period.parse(name) > version.span]
        is_last = not entry.by_project and not any(step_for(state, series, name) for name in later)
        version = version.noting(candidate.measured([p for p in state.in_order() if p not in later] if is_last else ()))
    live = own.live
    is_live_already = live and live.vector == version.exact and series.has(live)
    # As after an undo, `gc` and an accept. It would be restored whatever the gate said now.
    is_back = not live and any(v.vector == version.exact and state.has_present_rows(v) for v in own.passed)
    outcome = "repair" if is_live_already or is_back or (entry.outcome == "repair" and run) else "live"
    verdict = Verdict()
    if outcome == "live" and (objection or is_blocked(state, period)):
        verdict = Verdict(objection or _why_blocked(series, period))
        outcome = "blocked"
    elif outcome == "live" and state.call.promote != "always":
        if own.doubted_since:
            candidate = replace(candidate, later=rows_after_giving_way(series, period), has_own_rows=False)
        verdict = candidate.verdict(version.flags)
        if state.call.promote == "better" and not verdict.objection:
            verdict = verdict._replace(objection=candidate.beats(opening))
        if own.doubted_since and verdict.lead and verdict.lead.value < 0 and not verdict.objection:
            verdict = verdict._replace(objection="The version before it gave way, and this one is behind too.")
        outcome = "staged" if verdict.objection else outcome
    if catch_up(series):
        raise OvertakenError(f"Another command changed {series.key.task} while {period} was judged. Try again.")
    fields = {"vector": version.exact, "outcome": outcome, "note": verdict.objection, "time": "", "by": ""}
    series.journal.append(entry.model_copy(update=fields))
    version = version.noting(Lineage(registered=now(), staged=verdict.objection, withdrawn=None))
    return register(series, trainer, version, run, partial(follow, series)), verdict


def register(
    series: OpenSeries, trainer: Trainer, version: Version, run: Run | None, store: Callable[[list[Newcomer]], object]
) -> Version:
    """Log a version's run, and have it stored."""
    tracker = series.backend.tracker()
    if run:
        logged = replay(tracker, trainer.task, run)
        version = version.noting(Lineage(losses=loss_curve(run.losses))).but(created=now(), run=logged.info.run_id)
        tracker.log(logged, {}, version.origin.metrics)
    is_live = bool(version.variant) and not version.origin.staged  # The journal speaks for all but the variants.
    store([Newcomer(version, series.drafts.held.get(version.vector), is_live, version.origin)])
    version = series.backend.index().find(version) or version
    if run:
        tracker.link(version)
    if version.origin.staged:
        warn(
            f"{version.task} {version.period} is staged, not promoted. {version.origin.staged} "
            f'To use it all the same, run `tvec promote "{version.task}, {version.period}@{version.number}"`.'
        )
    return version


def _why_blocked(series: OpenSeries, period: str) -> str:
    if series.state.call.promote == "never":
        return "The task's `promote` is `never`."
    cause = "The series is paused." if series.state.paused else why_pinned(series.state, period, series.name)
    return f"{cause} To lift that, run `tvec resume {series.named}`."


def _places_taken(current: Timeline, version: Version) -> tuple[str, ...]:
    """The vector that a version replaces, and the one that the next period started from."""
    own = [other.vector for other in current if other.period == version.period]
    following = next((other for other in current if other.span.start >= version.span.end), None)
    before = following and current.preceding(following.span)
    link = following.link if following and before and before.leads_to(following) else None
    return tuple(dict.fromkeys(filter(None, (*own, link))))


def _cause(series: OpenSeries, step: Step, live: Trained, job: Job) -> str:
    if not (version := series.version_of(live)):
        return "the registry lacks its version"
    return "it has learnt from what was undone or forgotten" if step.version else job.difference_from(version.origin)
