"""An owner's decisions: `undo`, `accept`, `pause`, `resume` and `adopt`. Each takes effect at once."""

from datetime import datetime, timedelta

from pipelines.series.journal.entries import Batch, Called, Decided, Paused, Relabelled, Resumed
from pipelines.series.journal.state import Arrival
from pipelines.series.opened import OpenSeries
from pipelines.series.opening import enter
from pipelines.series.reporting.summary import UpdateReport, listed
from pipelines.series.running import report_of, rest, settle
from registry.errors import InputError, some
from registry.values.period import Period, PeriodLike
from registry.values.relabelling import Relabelling
from registry.values.version import now


def undo(series: OpenSeries, number: int | None, why: str | None) -> UpdateReport:
    """Leave out a batch or a change of labels. By default that is the last, even if it is undone already."""
    arrival = _named(series, number)
    if arrival.status in ("undone", "replaced"):
        remark = f"Batch {arrival.batch} was {arrival.status} already. To undo another, give its number."
        return after_decision(series, "undo", remark)
    others = [other for other in series.state.arrivals if other.status == "accepted" and other is not arrival]
    has_own_vectors = any(own.live and own.live.reads and not own.live.partial for own in series.state.periods.values())
    if has_own_vectors and not any(isinstance(other.entry, Batch) for other in others):
        raise InputError(f"Batch {arrival.batch} has all the rows of {series.key.task}, so no model would be left.")
    enter(series, Decided(batch=arrival.batch, status="undone", note=why))
    return after_decision(series, "undo", f"Batch {arrival.batch} is undone: {listed(series, arrival).summary}")


def accept(series: OpenSeries, number: int, why: str | None) -> UpdateReport:
    """Take in a batch that was held or undone, in its place among the others."""
    arrival = _named(series, number)
    if arrival.status == "replaced":
        raise InputError(f"Later batches have replaced all the rows of batch {arrival.batch}.")
    if arrival.status != "accepted" and isinstance(arrival.entry, Batch):
        enter(series, Decided(batch=arrival.batch, status="accepted", note=why))
    elif arrival.status != "accepted":  # What a registry has undone stays so, and so the change is made anew.
        enter(series, *(entry_for_labels(series, change) for change, own in series.relabellings if own is arrival))
    return after_decision(series, "accept", f"Batch {arrival.batch} is accepted.")


def pause(series: OpenSeries, why: str | None) -> UpdateReport:
    """Stop training on new rows. They are still kept."""
    enter(series, *([] if series.state.paused else [Paused(note=why)]))
    return report_of(series, [], remarks=[f"{series.key.task} is paused."])


def resume(series: OpenSeries, period: PeriodLike | None, why: str | None) -> UpdateReport:
    """Lift the pause and every pin, or one period's pin, and do what has waited."""
    name = None if period is None else Period.parse(period).name
    pinned = [own for own in series.state.in_order() if series.state.periods[own].pin and name in (None, own)]
    lifted = [*(["the pause"] if series.state.paused and not name else []), *(f"the pin of {own}" for own in pinned)]
    enter(series, *([Resumed(period=name, note=why)] if lifted else []))
    return after_decision(
        series, "resume", f"Lifted {some(lifted, 12)}." if lifted else "Nothing was paused or pinned."
    )


def after_decision(series: OpenSeries, command: str, remark: str) -> UpdateReport:
    """Bring a series up to date after a decision."""
    steps = settle(series, Called(command=command, promote=series.task.promote))
    rest(series)
    return report_of(series, steps, remarks=[remark])


def entry_for_labels(series: OpenSeries, change: Relabelling) -> Relabelled:
    """The entry for a new change of labels. A registry orders those by their times, so its own follows all others'."""
    times = [datetime.fromisoformat(earlier.created) + timedelta(microseconds=1) for earlier, _ in series.relabellings]
    created = max([datetime.fromisoformat(now()), *times]).isoformat(timespec="microseconds")
    change = Relabelling.model_validate(change.model_dump() | {"created": created})
    return Relabelled(id=change.id, change=change.to_bytes().decode(), note=change.summary)


def _named(series: OpenSeries, number: int | None) -> Arrival:
    found = [arrival for arrival in series.state.arrivals if number is None or str(arrival.batch) == str(number)]
    if not found:
        task = series.key.task
        raise InputError(
            f"{task} has no batch {'to undo' if number is None else number}. `tvec batches {task}` lists them."
        )
    return found[-1]
