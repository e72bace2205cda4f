"""What a period needs, judged by its kept rows and by the records of its versions. No model is loaded."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from pipelines.data.table import hashed
from pipelines.project.record import recorded_task
from pipelines.training.head_rows import RECENT_PERIODS
from pipelines.upkeep.series import Upkeep
from registry.files import file_digest
from registry.rows.kept import RecordHeader, RowRecord
from registry.values.display import LEAST_TO_COMPARE
from registry.values.period import Period
from registry.values.timeline import Timeline
from registry.values.version import Version

Action: TypeAlias = Literal["train", "retrain", "amend", "restore", "retire", "wait"]
NEARLY_ALL = 0.9
_WORTH_TRAINING = 0.02
"""The share of a period's rows that have to change for it to be trained again."""


class Difference(NamedTuple):
    """How a period's rows differ from those that a version had."""

    new: int = 0
    corrected: int = 0
    deleted: int = 0
    """The deleted rows that the version was trained on."""
    matters: bool = False
    """Whether the rows to train on differ."""


class Need(NamedTuple):
    """What is to be done for a period."""

    action: Action
    difference: Difference
    """How the rows differ from the current version's."""
    version: Version | None
    """The one that stands for the rows already, that is to be restored or retired, or that is to be amended."""
    blocked: str | None = None
    """The decision of a person that keeps a new version from going live."""


@dataclass
class Needs:
    """Sets a series' rows beside its versions."""

    upkeep: Upkeep
    whole: Collection[str] = ()
    """The periods of which this call was given every row."""
    exact: bool = False
    """Whether any change at all is worth training for: of a row, of a setting, or of the vector to start from."""
    _tainted: dict[str, bool] = field(default_factory=dict)
    _differences: dict[tuple[str, str], Difference] = field(default_factory=dict)

    def of(self, period: str, chain: Timeline) -> Need:
        """A period's need. `chain` has the vectors that it may start from."""
        rows = self.upkeep.rows_of(period)
        versions = self._versions(period)
        current = next((version for version in versions if version.current), None)
        tainted = bool(current and self.is_tainted(current))
        difference = self.difference(current) if current else Difference(len(rows), matters=True)
        blocked = self._blocked(versions, current)
        parent = chain.preceding(Period.parse(period))
        for version in sorted(versions, key=lambda version: version.current)[::-1]:
            if self._may_stand_for_rows(version, versions, current) and self._is_up_to_date(version, parent):
                again = not (version.current or version.retired) and self._may_return(version, current, blocked)
                return Need("restore" if again else "wait", difference, version, blocked)
        anchor = current and self._vector_to_amend(current)
        least = 1 if period in self.upkeep.task.periods else self.upkeep.task.data.least_rows
        if not (self.exact or tainted or difference.deleted):
            least = max(least, self.rows_to_judge(period))
        if len(rows) >= least and (rows["split"] == "train").any():
            return Need("amend" if anchor else "retrain" if current else "train", difference, anchor, blocked)
        return Need("retire" if (tainted or difference.deleted) and not anchor else "wait", difference, current)

    def fallback(self, period: str) -> Version | None:
        """If a period's current version is tainted, the last one that served before it and is not."""
        versions = self._versions(period)
        if not any(version.current and self.is_tainted(version) for version in versions):
            return None
        served = (v for v in reversed(versions) if not (v.retired or v.origin.staged or self.is_tainted(v)))
        return next(served, None)

    def is_tainted(self, version: Version) -> bool:
        """Whether a version, or one that it descends from, has learnt from what was undone or forgotten since."""
        if version.vector not in self._tainted:
            record = self.upkeep.records.get(version)
            tainted = False
            if record and (record.header.sources or self.in_hand(version)):
                parents = (v for v in self.upkeep.versions if version.parent in v.ids)
                sources = (*record.header.sources, *record.header.earlier_batches)
                tainted = record.header.erased or not self._undone.isdisjoint(sources)
                tainted = tainted or any(map(self.is_tainted, parents))
            self._tainted[version.vector] = tainted
        return self._tainted[version.vector]

    def has_rejected_successor(self, version: Version) -> bool:
        """Whether the gate or a person has turned down a later version of its period, whose rows are still kept."""
        later = (other for other in self._versions(version.period) if other.registered > version.registered)
        return any(other.vector != version.vector and not self.is_tainted(other) for other in later)

    def forget(self, version: Version) -> None:
        """Take note that a vector has a new record."""
        self._tainted.pop(version.vector, None)
        self._differences.pop((version.period, version.vector), None)

    def in_hand(self, version: Version) -> bool:
        """Whether the rows that a version's period had are among the kept ones."""
        if version.period in self.whole:
            return True
        if not (record := self._record(version)):
            return False
        if record.header.sources:
            return not version.origin.amended
        return bool(record.rows["text_hash"].isin(self.upkeep.kept.log["text_hash"]).mean() >= NEARLY_ALL)

    def difference(self, version: Version) -> Difference:
        """How a period's rows have changed since a version was trained. Without a record, all rows are new."""
        if (key := (version.period, version.vector)) not in self._differences:
            self._differences[key] = self._difference(version)
        return self._differences[key]

    def _difference(self, version: Version) -> Difference:
        upkeep = self.upkeep
        rows = upkeep.rows_of(version.period)
        if not (record := self._record(version)):
            return Difference(len(rows), matters=bool(len(rows)))
        had = record.rows
        if upkeep.kind.answer == "label":
            had = had.assign(answer=upkeep.kind.cleaner.renamed_column(had["answer"], upkeep.label_key))
            had = had[had["answer"] != ""]
        now, then = (hashed(each[["text_hash", "answer"]]) for each in (rows, had))
        changed = rows[~now.isin(then)]
        corrected = int(changed["origin"].isin(had["origin"]).sum())
        lacking = had[had["trained"] & ~then.isin(now[rows["split"] == "train"])]
        if not (record.header.sources or self.in_hand(version)):
            lacking = lacking[:0]
        deleted = len(lacking) and (~lacking["origin"].isin(upkeep.origins_of(version.period))).sum()
        matters = len(lacking) or (changed["split"] == "train").any()
        return Difference(len(changed) - corrected, corrected, int(deleted), bool(matters))

    def least_changes(self, period: str) -> int:
        """How many of a period's rows have to be new or corrected for it to be trained."""
        return max(self.upkeep.task.data.least_rows, round(_WORTH_TRAINING * len(self.upkeep.rows_of(period))))

    def rows_to_judge(self, period: str) -> int:
        """About how many rows a period needs before the gate has enough held-out ones, with the periods before it."""
        upkeep = self.upkeep
        past = [v.period for v in upkeep.current if v.span.end <= Period.parse(period).start][-RECENT_PERIODS:]
        held_out = sum((upkeep.rows_of(each)["split"] != "train").sum() for each in (period, *past))
        if not upkeep.current or held_out >= LEAST_TO_COMPARE:
            return 0
        return min(len(upkeep.rows_of(period)) + 5 * int(LEAST_TO_COMPARE - held_out), 10 * LEAST_TO_COMPARE)

    @property
    def _undone(self) -> set[str]:
        batches = {batch.id for batch in self.upkeep.kept.batches.values() if batch.state == "undone"}
        return batches | {change.id for change, undone in self.upkeep.relabellings if undone}

    def _versions(self, period: str) -> list[Version]:
        versions = self.upkeep.history.index.slots.get((self.upkeep.series, period), [])
        counted = (v for v in versions if not (v.origin.withdrawn if v.retired else v.absent and not v.current))
        return sorted(counted, key=lambda v: v.registered)

    def _record(self, version: Version) -> RowRecord | None:
        """A version that was trained elsewhere on the very rows that are kept here has those as its record."""
        upkeep = self.upkeep
        record = upkeep.records.get(version)
        if record or not (version.origin.data_hash and len(upkeep.rows_of(version.period))):
            return record
        if version.origin.data_hash == file_digest(upkeep.splits.path(version.period, "train")):
            upkeep.records.put(version, upkeep.record_of(version.period)._replace(header=RecordHeader()))
        return upkeep.records.get(version)

    def _may_stand_for_rows(self, version: Version, versions: list[Version], current: Version | None) -> bool:
        """Whether a version may stand for its period's rows. One that lost a conflict to a pulled version may not."""
        if self.is_tainted(version):
            return False
        if not current or version.current:
            return True
        if version.origin.staged:
            return not self.is_tainted(current)
        replaced = any(version.vector in other.origin.replaces for other in versions)
        return replaced or not current.origin.job or bool(self._record(current))

    def _is_up_to_date(self, version: Version, parent: Version | None) -> bool:
        upkeep = self.upkeep
        difference = self.difference(version)
        record = self._record(version)
        if version.period in self.whole and (not record or (record.header.sources and version.origin.amended)):
            return False
        if self.exact and self.in_hand(version):
            same_start = version.link in (parent.ids if parent else [None])
            recipe = version.origin.parameters and recorded_task(version, upkeep.backend.objects).recipe()
            return same_start and not difference.matters and recipe == upkeep.task.recipe()
        if parent and version.link and not parent.leads_to(version) and self.in_hand(version):
            return False
        enough = difference.new + difference.corrected >= self.least_changes(version.period)
        return not (difference.deleted or (enough and difference.matters))

    def _may_return(self, version: Version, current: Version | None, blocked: str | None) -> bool:
        """Whether a version that is not current goes to the gate again. A choice made by hand stands."""
        if self.upkeep.rule == "always" and version.origin.staged:
            return True
        if blocked or version.origin.staged:
            return self.exact and not blocked and not self.upkeep.stage_reason
        return not current or ((current.origin.registered or "") > version.registered and bool(self._record(current)))

    def _vector_to_amend(self, current: Version) -> Version | None:
        """The vector to go on from gently, since its own rows are not in hand."""
        if self.in_hand(current):
            return None
        record = self._record(current)
        amended_here = record and record.header.sources
        return next((v for v in self.upkeep.versions if amended_here and current.parent in v.ids), current)

    def _blocked(self, versions: list[Version], current: Version | None) -> str | None:
        """A period that a person has retired or rolled back stays so, until they promote a version or undo its rows."""
        served = [v for v in versions if v.current or not (v.origin.staged or self.is_tainted(v))]
        if not served or served[-1].current or self.upkeep.rule == "always":
            return None
        last = served[-1]
        remedy = f"To lift that, undo the batch that was at fault, or run `{last.promotion()}`."
        if not current:
            return f"Version {last.number} of {last.period} was retired. {remedy}" if last.retired else None
        record = self._record(last)
        own = self._record(current)
        is_earlier = own or last.parent in current.ids
        if record and is_earlier and set(record.header.sources) - set(own.header.sources if own else ()):
            return f"{last.period} was rolled back from version {last.number}, whose rows are still kept. {remedy}"
        return None
