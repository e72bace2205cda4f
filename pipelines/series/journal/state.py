"""The fold: all that follows from a journal's entries."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pipelines.series.journal.entries import (
    Adopted,
    Batch,
    BatchStatus,
    Called,
    Checked,
    Decided,
    Entry,
    Failed,
    Forgot,
    Looked,
    Paused,
    Relabelled,
    Rested,
    Resumed,
    Retired,
    Served,
    Settings,
    Trained,
)
from registry.values.period import Period


@dataclass
class Arrival:
    """A batch or a change of labels, and what has become of it."""

    batch: int
    """The number by which people name it."""
    entry: Batch | Relabelled
    statuses: list[tuple[int, BatchStatus]]
    """Each status that it has had, with the entry that gave it."""
    cause: str | None = None
    """Why it was held."""

    @property
    def status(self) -> BatchStatus:
        """Its status now."""
        return self.statuses[-1][1]

    def was_accepted(self, at: int) -> bool:
        """Whether it counted once the journal had so many entries."""
        return next((status for number, status in reversed(self.statuses) if number <= at), None) == "accepted"

    def was_read_by(self, version: Trained, periods: Iterable[str]) -> bool:
        """Whether a version learnt from it, in any of these periods."""
        if isinstance(entry := self.entry, Relabelled):
            return not version.by_project and self.was_accepted(version.as_of)
        if (version.by_project and entry.command != "project") or set(entry.periods).isdisjoint(periods):
            return False
        return self.was_accepted(version.reach) and self.was_accepted(version.as_of)


class Pin(NamedTuple):
    """A person's rollback or retirement."""

    entry: Served
    rejected: Trained | None
    """The version that was live, if that is another."""
    batches: list[Arrival]
    """What the rejected version had learnt from, and the chosen one had not."""


class Tenure(NamedTuple):
    """A version that was live, or none, and the entry from which it was."""

    version: Trained | None
    since: int


@dataclass
class PeriodState:
    """What a journal says of one period."""

    arrivals: list[Arrival] = field(default_factory=list)
    versions: list[Trained] = field(default_factory=list)
    live: Trained | None = None
    since: Served | Trained | Looked | None = None
    """The entry that made it live."""
    passed: list[Trained] = field(default_factory=list)
    """The versions that the gate or a person let through, and that no person has turned down since."""
    line: list[Tenure] = field(default_factory=list)
    """A rival, and then what has been live after it. It is empty if the live version has nothing to prove."""
    dismissed: dict[str, Looked] = field(default_factory=dict)
    """The versions that later rows have turned down."""
    doubted_since: int = 0
    """If what is live came back because its successors were behind, the entry from which those were served."""
    looked: int = 0
    """The last entry at which the rows showed nothing new."""
    retired: dict[str, Retired] = field(default_factory=dict)
    pin: Pin | None = None
    touched: int = 0
    """The last entry that changed its rows."""
    whole: int = 0
    """The last entry at which all its rows were in hand."""
    resumed: int = 0

    @property
    def is_pinned(self) -> bool:
        """Whether a person's choice holds. One that kept some batches out has done its work once they are undone."""
        return bool(self.pin) and not (self.pin and {batch.status for batch in self.pin.batches} == {"undone"})

    def find(self, vector: str | None) -> Trained | None:
        """The latest entry for a vector."""
        return next((version for version in reversed(self.versions) if version.vector == vector), None)


class State:
    """A series after some entries."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.entries: list[Entry] = []
        self.settings: Settings | None = None
        self.call = Called(command="")
        self.arrivals: list[Arrival] = []
        self.periods = defaultdict[str, PeriodState](PeriodState)
        self.forgotten: list[Forgot] = []
        self.paused: Paused | None = None
        self.max_drop: float | None = None
        self.stale: dict[bool, Checked] = {}
        """The findings that stand, by whether they are from scores on arrival."""
        self.known: set[str] = set()
        """The hashes of the entries, and the ids of the registry's choices, that the journal accounts for."""
        self.failed: Failed | None = None
        self.last_decision = 0
        self.last_rest = 0
        self.derived: dict[str, Any] = {}
        """What has been worked out from the state as it is now."""
        self._in_order: list[str] = []
        self._decided: dict[int, Arrival] = {}
        self._by_vector: dict[str, Trained] = {}
        self._parents: dict[int, Trained | None] = {}
        for entry in entries:
            self.apply(entry)

    def apply(self, entry: Entry) -> None:
        """Take in the next entry."""
        self.entries.append(entry)
        self.known.add(entry.hash)
        self.derived.clear()
        match entry:
            case Settings():
                self.settings = entry
            case Batch() | Relabelled():
                self.arrivals.append(arrival := Arrival(len(self.arrivals) + 1, entry, [], entry.note))
                for period in entry.periods if isinstance(entry, Batch) else ():
                    self.periods[period].arrivals.append(arrival)
                self._decide(arrival, "held" if isinstance(entry, Batch) and entry.held else "accepted")
            case Decided():
                self.last_decision = entry.number
                self._decided[entry.batch] = self.arrivals[entry.batch - 1]
                self._decide(self._decided[entry.batch], entry.status)
                if entry.status == "held":
                    self._decided[entry.batch].cause = entry.note
            case Forgot():
                self.forgotten.append(entry)
            case Called():
                self.call = entry
                self.max_drop = self.max_drop if entry.max_drop is None else entry.max_drop
                for period in entry.whole:
                    self.periods[period].whole = entry.number
            case Trained():
                self._add(entry)
            case Looked():
                self._look(entry)
            case Served():
                self._serve(entry)
            case Retired():
                self.periods[entry.period].retired[entry.vector] = entry
                self.known.add(entry.choice or entry.hash)
            case Paused():
                self.paused = entry
            case Resumed():
                self._resume(entry)
            case Adopted():
                self.known.update(entry.entries)
            case Checked(stale=True):
                self.stale[entry.on_arrival] = entry
            case Checked():
                self.stale.pop(entry.on_arrival, None)
            case Failed():
                self.failed = entry
            case Rested():
                self.failed = None
                self.last_rest = entry.number

    @property
    def has_trained(self) -> bool:
        """Whether the series has had any version."""
        return bool(self._by_vector)

    def in_order(self) -> list[str]:
        """The periods that have rows or a version, in order of time."""
        if len(self._in_order) < len(self.periods):
            self._in_order = sorted(self.periods, key=Period.parse)
        return self._in_order

    def parent_of(self, version: Trained) -> Trained | None:
        """The version that one started from, if the journal has it."""
        return self._parents[version.number]

    def lacks_rows(self, version: Trained) -> bool:
        """Whether a version stands for rows that are not in hand, so that it cannot be trained again."""
        return not version.reach and self.periods[version.period].whole < version.number

    def is_erased(self, version: Trained) -> bool:
        """Whether a version or an ancestor has learnt from rows that were forgotten since."""
        return bool(self.forgotten) and any(
            forgot.number > own.number and own.vector in forgot.vectors
            for own in self._ancestry(version)
            for forgot in self.forgotten
        )

    def is_sound(self, version: Trained) -> bool:
        """Whether a version, its head and its ancestors have learnt from nothing that was undone, held or forgotten."""
        undone = [arrival for arrival in self._decided.values() if arrival.status != "accepted"]
        has_read = (arrival.was_read_by(own, own.reads) for arrival in undone for own in self._ancestry(version))
        return not (self.is_erased(version) or any(has_read))

    def has_present_rows(self, version: Trained) -> bool:
        """Whether a version read just those batches of its period that count now."""
        own = self.periods[version.period]
        return own.touched <= version.reach or all(
            arrival.was_read_by(version, [version.period]) == (arrival.status == "accepted")
            for arrival in reversed(own.arrivals)
        )

    def _ancestry(self, version: Trained | None) -> Iterable[Trained]:
        """A vector whose rows are not in hand has to do, and so do its ancestors, until those rows come."""
        while version and not self.lacks_rows(version):
            yield version
            version = self._parents[version.number]

    def _decide(self, arrival: Arrival, status: BatchStatus) -> None:
        was_accepted = arrival.was_accepted(len(self.entries))
        arrival.statuses.append((len(self.entries), status))
        if isinstance(arrival.entry, Batch) and (was_accepted or status in ("accepted", "undone")):
            for period in arrival.entry.periods:
                self.periods[period].touched = len(self.entries)

    def _add(self, version: Trained) -> None:
        own = self.periods[version.period]
        own.versions.append(version)
        own.retired.pop(version.vector, None)
        own.dismissed.pop(version.vector, None)
        self._parents[version.number] = self._by_vector.get(version.parent or "")
        self._by_vector[version.vector] = version
        if version.outcome in ("live", "repair"):
            self._let_through(version, version, is_tried=version.outcome == "live")
        if version.outcome == "live":
            own.pin = None
            self.stale.pop(False, None)

    def _let_through(self, version: Trained, entry: Trained | Looked, is_tried: bool) -> None:
        own = self.periods[version.period]
        if is_tried or own.line:
            own.line = [*(own.line or [Tenure(own.live, 0)]), Tenure(version, entry.number)]
        own.live = version
        own.since = entry
        own.doubted_since = 0 if is_tried else own.doubted_since
        own.passed.append(version)
        if version.reach and not version.partial:
            own.whole = max(own.whole, version.number)

    def _look(self, entry: Looked) -> None:
        own = self.periods[entry.period]
        version = own.find(entry.vector)
        place = max((n for n, tenure in enumerate(own.line) if version and tenure.version is version), default=0)
        match entry.verdict:
            case "close":
                own.looked = entry.number
            case "confirmed":
                own.line = own.line[place:] if place else []
            case "behind":
                rival, *others = (tenure.version for tenure in own.line[place:])
                own.dismissed |= {other.vector: entry for other in others if other and other.vector != entry.vector}
                own.passed = [passed for passed in own.passed if passed not in others or passed is rival]
                own.doubted_since = own.line[min(place + 1, len(own.line) - 1)].since
                own.line = []
                own.live = rival
                own.since = entry
            case "ahead" if version:
                self._let_through(version, entry, is_tried=True)
            case "dismissed" if version:
                own.dismissed[version.vector] = entry

    def _serve(self, entry: Served) -> None:
        """A person who chooses any but the newest version has turned that one down."""
        own = self.periods[entry.period]
        chosen = next((version for version in own.versions if version.number == entry.trained), own.find(entry.vector))
        self.known.add(entry.choice or entry.hash)
        if chosen and entry.trained:
            self._by_vector[chosen.vector] = chosen
        if chosen is own.live:
            return
        if entry.choice:
            newest = next(filter(self.is_sound, reversed(own.versions)), None)
            own.pin = None if chosen and newest in (chosen, None) else self._pin(entry, chosen)
            own.passed = [] if own.pin else own.passed
            own.passed += [chosen] if chosen else []
        own.line = []
        own.doubted_since = 0
        own.live = chosen
        own.since = entry
        own.retired.pop(entry.vector or "", None)

    def _pin(self, entry: Served, chosen: Trained | None) -> Pin:
        own = self.periods[entry.period]
        rejected = own.live or (own.pin and own.pin.rejected)

        def read_by(version: Trained | None) -> list[Arrival]:
            return [arrival for arrival in own.arrivals if version and arrival.was_read_by(version, [entry.period])]

        kept = {arrival.batch for arrival in read_by(chosen)}
        earlier = own.pin.batches if own.pin else []
        return Pin(entry, rejected, [batch for batch in (*earlier, *read_by(rejected)) if batch.batch not in kept])

    def _resume(self, entry: Resumed) -> None:
        for period in [entry.period] if entry.period else self.periods:
            own = self.periods[period]
            if own.pin or self.paused:
                own.resumed = entry.number
            own.pin = None
        self.paused = self.paused if entry.period else None
