"""What `update` has to do, worked out from the rows in hand and from what the series remembers. No model is needed."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from pipelines.data.partition import NO_ANSWER, TRAIN, Partition
from pipelines.gate import rejected
from pipelines.project.splitting import LEAST_ROWS
from pipelines.training.trainer import rows_of
from pipelines.upkeep.rows import RowKeys
from registry.history import History
from registry.rows.fingerprints import Fingerprints
from registry.values.period import Period
from registry.values.version import Series, Version
from registry.weights.tensor import Array

Action = Literal["train", "retrain", "amend", "wait"]
_NEARLY_ALL = 0.9
_WORTH_RETRAINING, _WORTH_PASSING_ON = 0.01, 0.2
"""The shares of a period's rows that have to change for it to be trained again, and for the later periods to be."""
_LATEST_TRIES = 5


@dataclass
class PeriodStep:
    """What is to be done for one period."""

    period: Period
    action: Action
    """`train` a new period, `retrain` one from all its rows, `amend` its vector with a few, or `wait` for more."""
    new: int
    corrected: int
    splits: Sequence[Array] = field(repr=False)
    hold: str | None = None
    """A reason why its vector may only be staged."""
    passes_on: bool = False
    """Whether the next period is trained again from it. If not, it takes its predecessor's place in the chain."""


class StepPlanner:
    """Sets a table beside a series."""

    def __init__(
        self, partition: Partition, history: History, series: Series, keys: RowKeys, answer: str | None
    ) -> None:
        self.partition, self.history, self.series, self.keys, self.answer = partition, history, series, keys, answer
        self.current = history.index.current(series)
        self.tried = {Period.parse(p): _tried(own) for (s, p), own in history.index.slots.items() if s == series}
        """For each period, its current version and those that came after."""
        self.labelled = self._by_period()

    def steps(self, chained: bool) -> list[PeriodStep]:
        """In order of time. A period with nothing new has none."""
        steps: list[PeriodStep] = []
        for period in sorted(self.labelled):
            version = next((v for v in self.tried.get(period, ()) if v.current), None)
            whole = bool(version and self._is_whole(version))
            earlier = self.current.preceding(period)
            before = steps[-1] if steps and (not earlier or steps[-1].period >= earlier.span) else None
            passed = bool(chained and whole and before and before.passes_on)
            if before:
                before.passes_on = passed
            if step := self._step(
                period, version, whole, relink=passed or (chained and whole and self._is_adrift(period))
            ):
                steps.append(step)
        for step in steps:
            following = next((version.span for version in self.current if version.span > step.period), None)
            step.passes_on &= any(other.period == following and other.action == "retrain" for other in steps)
        return steps

    def _step(self, period: Period, version: Version | None, whole: bool, relink: bool) -> PeriodStep | None:
        rows, partition = self.labelled[period], self.partition
        splits = partition.splits(rows)
        chosen, records = np.concatenate(splits), self._records(period)
        fresh = ~np.isin(self._keys(chosen), _joined([self.keys.remembered(record) for record in records]))
        corrected = int((fresh & np.isin(chosen["text"], _joined([record.rows["text"] for record in records]))).sum())
        if self._is_unchanged(period, splits[TRAIN]):
            fresh[:], corrected = False, 0
        if not (changed := int(fresh.sum())) and not relink:
            return None
        action: Action = "train" if not version else "retrain" if whole else "amend"
        if action == "amend" and version and (own := self.history.fingerprints(version)):
            splits = [part[~np.isin(self._keys(part), self.keys.remembered(own))] for part in splits]
        least = min(LEAST_ROWS, partition.reader.data.max_rows.train or LEAST_ROWS)
        enough = changed >= max(least, whole * _WORTH_RETRAINING * len(chosen))
        if not (relink or (enough and len(splits[TRAIN]) >= (1 if version else least))):
            action = "wait"
        passes_on = action != "wait" and (relink or not version or changed >= _WORTH_PASSING_ON * rows_of(version))
        return PeriodStep(period, action, changed - corrected, corrected, splits, self._hold(period, splits), passes_on)

    def _by_period(self) -> dict[Period, Array]:
        """The rows that have answers. A text that the series knows stays in its period, whatever date it has now."""
        partition, found = self.partition, defaultdict[Period, list[Array]](list)
        homes = [(period, record.rows["text"]) for period in sorted(self.tried) for record in self._records(period)]
        homes = homes if partition.reader.data.repeats != "keep" else []
        texts, first = np.unique(_joined([texts for _, texts in homes]), return_index=True)
        numbers = np.repeat(np.arange(len(homes)), [len(texts) for _, texts in homes])[first]
        for period in partition.places:
            rows = partition.rows(period)
            rows = rows[rows[self.answer] != NO_ANSWER] if self.answer else rows
            at = np.searchsorted(texts, rows["text"]).clip(max=len(texts) - 1)
            home = np.where(texts[at] == rows["text"], numbers[at], -1) if len(texts) else np.full(len(rows), -1)
            for number in np.unique(home).tolist():
                found[homes[number][0] if number >= 0 else period].append(rows[home == number])
        return {period: np.concatenate(parts) for period, parts in found.items()}

    def _records(self, period: Period) -> list[Fingerprints]:
        return list(filter(None, map(self.history.fingerprints, self.tried.get(period, ()))))

    def _keys(self, rows: Array) -> Array:
        return self.keys.of(rows["text"], rows[self.answer or "label"], self.partition.spool.answers.values())

    def _is_whole(self, version: Version) -> bool:
        """Whether nearly all of a version's rows are in hand. One without a record is judged by their number."""
        rows, record = self.labelled[version.span], self.history.fingerprints(version)
        if record:
            had = record.rows["text"][self.keys.remembered(record) != 0]
            if np.isin(had, rows["text"]).sum() < _NEARLY_ALL * len(had):
                return False
            if len(record.trained) >= _NEARLY_ALL * rows_of(version):
                return True
        return len(self.partition.splits(rows)[TRAIN]) >= _NEARLY_ALL * rows_of(version)

    def _is_unchanged(self, period: Period, train: Array) -> bool:
        """An earlier release kept no fingerprints, but a hash of the whole training split."""
        if not (
            hashes := {v.origin.data_hash for v in self.tried.get(period, ()) if not v.origin.fingerprints} - {None}
        ):
            return False
        return hashlib.sha256(b"".join(map(b"".join, self.partition.spool.lines(train)))).hexdigest() in hashes

    def _is_adrift(self, period: Period) -> bool:
        """Whether the vector that it started from is no longer current, and no new start was tried."""
        earlier, tried = self.current.preceding(period), self.tried[period]
        return bool(earlier and any(v.link for v in tried) and not any(map(earlier.leads_to, tried)))

    def _hold(self, period: Period, splits: Sequence[Array]) -> str | None:
        """Rows that a person has rolled back do not come in again with the next few."""
        tried, in_hand = self.tried.get(period, []), self._keys(np.concatenate(splits))
        accepted = _joined(
            [self.keys.remembered(r) for v in tried if v.current and (r := self.history.fingerprints(v))]
        )
        for version in (version for version in tried if rejected(version, self.history.index)):
            record = self.history.fingerprints(version)
            brought = np.setdiff1d(self.keys.remembered(record), accepted) if record else np.zeros(0)
            if len(brought) and np.isin(brought, in_hand).mean() >= _NEARLY_ALL:
                return f"It has the rows of version {version.number}, which was retired or rolled back."
        return None


def _tried(versions: Sequence[Version]) -> list[Version]:
    by_age = sorted(versions, key=lambda version: version.origin.registered or version.created)
    current = [version for version in by_age if version.current]
    return [*current, *by_age[by_age.index(current[0]) + 1 if current else 0 :][-_LATEST_TRIES:]]


def _joined(arrays: Sequence[Array]) -> Array:
    return np.concatenate([np.zeros(0, np.uint64), *arrays])
