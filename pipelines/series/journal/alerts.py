"""What needs a person. An alert follows from the state, so it lasts for as long as its cause does."""

from collections.abc import Callable, Iterator, Sequence
from datetime import date, datetime
from itertools import pairwise
from typing import Literal, NamedTuple

from pipelines.series.journal.entries import Batch, Looked, Trained
from pipelines.series.journal.state import Arrival, State
from pipelines.series.journal.steps import Facts, last_tried
from registry.errors import HeldError

Kind = Literal["held", "staged", "pinned", "paused", "stale", "silent", "failed"]
_STALE = 3


class Alert(NamedTuple):
    """Something that needs a person, and the command that ends it."""

    kind: Kind
    message: str
    command: str

    def __str__(self) -> str:
        return f"{self.message} Run `{self.command}`."


def alerts_of(state: State, facts: Facts, task: str, name: Callable[[Trained], str]) -> Iterator[Alert]:
    """A series' alerts. `task` is how commands name the series, and `name` gives a version's number."""
    yield from (batch_alert(arrival, task) for arrival in state.arrivals if arrival.status == "held")
    for period in state.in_order():
        own = state.periods[period]
        tried = last_tried(state, facts, period)
        if own.is_pinned:
            assert own.pin
            # A retired period that gets no more rows is simply gone.
            since = own.live.reach if own.live else own.pin.entry.number
            if any(arrival.status == "accepted" and arrival.entry.number > since for arrival in own.arrivals):
                yield Alert("pinned", why_pinned(state, period, name), f"tvec resume {task} --period {period}")
        elif tried and tried is not own.live and tried.vector not in own.retired and not state.paused:
            yield _staged(tried, own.dismissed.get(tried.vector), task, name(tried))
    if state.paused:
        message = f"{state.paused.by} paused it, so new rows are kept and not trained on. {state.paused.note or ''}"
        yield Alert("paused", message.strip(), f"tvec resume {task}")
    if state.failed:
        yield Alert("failed", f"The last call failed: {state.failed.note}", f"tvec update {task}")
    for finding in state.stale.values():
        yield Alert("stale", finding.note or "The model is stale.", f"tvec update {task} --data LABELLED")


def _staged(version: Trained, dismissal: Looked | None, task: str, number: str) -> Alert:
    word, _, options = task.partition(" ")
    which = f'"{word}, {version.period}@{number}" {options}'.strip()
    message = f"{version.period} is staged as version {number}. {(dismissal or version).note or ''}".strip()
    if dismissal:
        return Alert("staged", message, f"tvec retire {which}")
    return Alert("staged", f"{message} Later rows may overturn that, and so may you.", f"tvec promote {which}")


def silence(state: State, task: str, now: datetime) -> Iterator[Alert]:
    """An alert, if no row has come for three times the usual wait."""
    entries = (arrival.entry for arrival in state.arrivals[-30:] if isinstance(arrival.entry, Batch))
    days = sorted({date.fromisoformat(entry.time[:10]) for entry in entries})
    if len(waits := sorted((later - earlier).days for earlier, later in pairwise(days))) < 3:
        return
    if (waited := (now.date() - days[-1]).days) > 3 * (usual := waits[len(waits) * 3 // 4]):
        message = f"No new row has come for {waited} days, where the usual wait is up to {usual}. Check the source."
        yield Alert("silent", message, f"tvec update {task} --data FILE")


def batch_alert(arrival: Arrival, task: str) -> Alert:
    """What to do about a batch that is not accepted."""
    accept = f"tvec accept {task} {arrival.batch}"
    if arrival.status == "held":
        ways = f"If its rows are right, `{accept}` takes them in. Otherwise leave them out for good."
        undo = f"tvec undo {task} {arrival.batch}"
        return Alert("held", f"Batch {arrival.batch} is held. {arrival.cause or ''} {ways}", undo)
    return Alert("held", f"Batch {arrival.batch} was undone, so its rows stay out unless you accept it.", accept)


def why_pinned(state: State, period: str, name: Callable[[Trained], str]) -> str:
    """A person's choice for a period, in words."""
    own = state.periods[period]
    rejected = own.pin and own.pin.rejected and name(own.pin.rejected)
    what = (
        f"{period} was rolled back from version {rejected}"
        if own.live
        else f"Version {rejected} of {period} was retired"
    )
    return f"{what if rejected else f'{period} was pinned'}, so its new rows do not go live."


def exit_status(alerts: Sequence[Alert]) -> int:
    """4 if something waits for a person, or else 3 if the model is stale, or else 0."""
    kinds = {alert.kind for alert in alerts}
    return HeldError.exit_status if kinds - {"stale", "silent"} else _STALE if kinds else 0
