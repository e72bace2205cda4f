"""The next step: what a series' state calls for. Periods go oldest first, so a parent is sound before its child is."""

from bisect import bisect_right
from itertools import takewhile
from operator import itemgetter
from typing import Literal, NamedTuple, Protocol

from pipelines.series.journal.entries import Trained
from pipelines.series.journal.state import State
from registry.values.period import Period


class Difference(NamedTuple):
    """How a period's rows differ from those that a version had."""

    new: int = 0
    corrected: int = 0
    deleted: int = 0
    """The deleted rows that the version was trained on."""
    matters: bool = False
    """Whether the rows to train on differ."""


class Facts(Protocol):
    """What the entries alone cannot say, since they hold neither rows nor weights."""

    def has(self, version: Trained) -> bool:
        """Whether the registry has a version's weights."""

    def has_present_settings(self, version: Trained) -> bool:
        """Whether a version was trained as the series is set now."""

    def difference(self, period: str, version: Trained | None) -> Difference:
        """How a period's rows have changed since a version was trained. Without one, all are new."""

    def least_changes(self, period: str) -> int:
        """How many of a period's rows have to be new or corrected for it to be trained again."""

    def shortfall(self, period: str, reach: int | None, to_judge: bool) -> int:
        """How many more rows a period needs to be trained on, and with `to_judge`, for the gate to judge the result."""


class Step(NamedTuple):
    """One thing to do for one period."""

    action: Literal["train", "repair", "judge", "look", "restore", "retire"]
    """`repair` trains the live version again on the rows that it had, less those that are gone."""
    period: str
    version: Trained | None = None
    """The one to repair, judge, restore or retire."""


def next_step(state: State, facts: Facts) -> Step | None:
    """The step that comes next, or None at rest."""
    return next(filter(None, (step_for(state, facts, period) for period in state.in_order())), None)


def step_for(state: State, facts: Facts, period: str) -> Step | None:
    """First see to it that the right one of the versions that passed is live. Then judge by new rows. Then learn."""
    live = state.periods[period].live
    if (best := _best_passed(state, facts, period)) is not live and best:
        return Step("restore", period, best)
    if live and not best:
        can_train = not state.lacks_rows(live) and not facts.shortfall(period, live.reach or None, to_judge=False)
        return Step("repair" if can_train else "retire", period, live)
    is_exact = period in state.call.exact
    if state.paused and not is_exact:
        return None
    if _is_due_a_look(state, facts, period):
        return Step("look", period)
    tried = last_tried(state, facts, period)
    if tried and not _is_out_of_date(state, facts, tried):
        return Step("judge", period, tried) if _awaits_the_gate(state, tried) else None
    has_lost_rows = bool(live and facts.difference(period, live).deleted)
    if not facts.shortfall(period, None, to_judge=not (is_exact or has_lost_rows)):
        return Step("train", period)
    return Step("retire", period, live) if live and has_lost_rows and not own_start(state, period) else None


def last_tried(state: State, facts: Facts, period: str) -> Trained | None:
    """The version that stands for a period's rows: the live one, or a later one that was kept out or turned down."""
    own = state.periods[period]
    for version in reversed(own.versions):
        if (own.live and version.vector == own.live.vector) or version in own.passed:
            break
        if retired := own.retired.get(version.vector):
            counts = bool(retired.choice) and retired.number > own.resumed
        else:
            counts = facts.has(version)
        if counts and state.is_sound(version):
            return version
    return own.live


def challenger(state: State, facts: Facts, period: str) -> Trained | None:
    """The first version that the gate has kept out since the live one was trained, and that may yet go live."""
    own = state.periods[period]
    later = takewhile(lambda version: version is not own.live, reversed(own.versions))
    staged = (v for v in reversed(list(later)) if v.outcome == "staged" and v.reach and v not in own.passed)
    open_ones = (v for v in staged if v.vector not in own.retired and v.vector not in own.dismissed)
    return next((v for v in open_ones if own.find(v.vector) is v and facts.has(v) and state.is_sound(v)), None)


def answered_by(state: State, period: str) -> list[str]:
    """The periods whose rows a period's version answers for: its own, and the later ones if none has a version."""
    later = state.in_order()[state.in_order().index(period) + 1 :]
    return [period] if any(state.periods[name].live for name in later) else [period, *later]


def chain(state: State) -> dict[str, Trained]:
    """The version of each period that a later one may start from. Where nothing goes live, that is the call's own."""
    found = {period: own.live for period, own in state.periods.items() if own.live}
    for period in state.call.exact if state.call.promote == "never" else ():
        usable = (v for v in reversed(state.periods[period].versions) if v.vector not in state.periods[period].retired)
        if newest := next(filter(state.is_sound, usable), None):
            found[period] = newest
    return found


def own_start(state: State, period: str) -> Trained | None:
    """The vector of a period that its finetunes start from, since the rows behind that are not in hand."""
    live = state.periods[period].live
    start = state.parent_of(live) if live and live.partial else live
    return start if start and state.lacks_rows(start) else None


def is_blocked(state: State, period: str) -> bool:
    """Whether a person keeps a period's new versions from going live."""
    is_stopped = bool(state.paused) or state.periods[period].is_pinned
    return state.call.promote == "never" or (is_stopped and state.call.promote != "always")


def _is_due_a_look(state: State, facts: Facts, period: str) -> bool:
    own = state.periods[period]
    if is_blocked(state, period) or state.call.promote == "always":
        return False
    staged = challenger(state, facts, period)
    starts = [tenure.since for tenure in own.line[1:2]] + ([staged.number] if staged else [])
    since = max(own.looked, min(starts, default=len(state.entries)))
    return any(state.periods[name].touched > since for name in answered_by(state, period))


def _best_passed(state: State, facts: Facts, period: str) -> Trained | None:
    """The version to serve: one that has just the present rows and parent, or else the last that is sound."""
    own = state.periods[period]
    live = own.live
    # A sound version that the registry has lost is made again, unless one with the same rows is there.
    least = live.reach if live and not facts.has(live) and state.is_sound(live) else 0

    def is_usable(version: Trained) -> bool:
        retired = own.retired.get(version.vector)
        is_dismissed = retired and retired.choice and version is not live
        return version.reach >= least and not is_dismissed and facts.has(version) and state.is_sound(version)

    fitting = (v for v in reversed(own.passed) if v.reach and state.has_present_rows(v))
    last = next(filter(is_usable, reversed(own.passed)), None) if live else None
    # Only an undo or an accept can make an earlier version fit again.
    if last and (last.number > state.last_decision or not last.reach):
        return last
    return next((version for version in fitting if _has_present_parent(state, version) and is_usable(version)), last)


def _preceding(state: State, period: str) -> Trained | None:
    """The version that a period would start from now."""
    if not (state.settings and state.settings.task["training"]["start"] == "previous"):
        return None
    if "chain" not in state.derived:
        spans = ((Period.parse(name), version) for name, version in chain(state).items())
        state.derived["chain"] = sorted((span.end, span.start, version) for span, version in spans)
    count = bisect_right(state.derived["chain"], Period.parse(period).start, key=itemgetter(0))
    return state.derived["chain"][count - 1][2] if count else None


def _has_present_parent(state: State, version: Trained) -> bool:
    parent = _preceding(state, version.period)
    start = state.parent_of(version)
    return bool(start and start.period == version.period) or version.parent == (parent and parent.vector)


def _is_out_of_date(state: State, facts: Facts, version: Trained) -> bool:
    period = version.period
    own = state.periods[period]
    is_in_hand = bool(version.reach) and not version.partial
    if not is_in_hand and own.whole > version.number and not own_start(state, period):
        return True
    has_seen_all = own.touched <= version.reach and bool(version.reads) and not version.by_project
    if is_in_hand and period in state.call.exact:
        is_of_this_call = has_seen_all and version.reach >= state.call.number
        is_as_asked = is_of_this_call or (
            facts.has_present_settings(version) and not facts.difference(period, version).matters
        )
        return not (is_as_asked and _has_present_parent(state, version))
    if is_in_hand and _parent_was_displaced(state, version):
        return True
    if has_seen_all or not own.touched:
        return False
    difference = facts.difference(period, version)
    is_enough = difference.new + difference.corrected >= facts.least_changes(period)
    return bool(difference.deleted) or (is_enough and difference.matters)


def _parent_was_displaced(state: State, version: Trained) -> bool:
    """Late rows for a period leave the later ones alone. A rollback does not, nor does a new period in between."""
    parent = state.parent_of(version)
    now = _preceding(state, version.period)
    if not (parent and now) or parent.vector == now.vector or parent.period == version.period:
        return False
    return parent.period != now.period or now.number < parent.number


def _awaits_the_gate(state: State, version: Trained) -> bool:
    """Whether a version that is not live is judged again: `train` has asked for it, or what kept it out is lifted."""
    own = state.periods[version.period]
    if version is own.live or version.vector in own.retired | own.dismissed or is_blocked(state, version.period):
        return False
    if version.outcome in ("staged", "blocked") and version.period in state.call.exact:
        return version.number < state.call.number
    return version.outcome != "staged" and own.resumed > version.number
