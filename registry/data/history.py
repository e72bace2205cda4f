"""What a series' versions were trained on, and what they said of held-out rows."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from registry.catalog.earlier_lineages import fingerprinted_rows, public_lineage
from registry.data.kept import CALIBRATION, Calibration, RowRecord, record_key, rows_store, write_parquet
from registry.data.sampling import AnyRow, text_hash
from registry.errors import RegistryError
from registry.store.objects import Store
from registry.values.index import Index
from registry.values.lineage import Lineage, Profile
from registry.values.plan import Plan
from registry.values.version import Version
from registry.weights.tensor import Array


class Records:
    """Reads and writes the records of a registry's versions. Each is read once."""

    def __init__(self, address: str, store: Callable[[], Store]) -> None:
        self.store = store
        """Opens the registry's own store."""
        self.store_of = cache(lambda series: rows_store(address, series))
        """Opens the private store of a series."""
        self._read: dict[str, RowRecord | None] = {}

    def get(self, version: Version) -> RowRecord | None:
        """A version's rows. They are not known if it was imported, or trained where the rows are kept elsewhere."""
        key = record_key(version.exact)
        if key not in self._read:
            record = RowRecord.read(self.store_of(version.series), key)
            if record is None and (rows := fingerprinted_rows(version, self.store())) is not None:
                record = RowRecord(rows)
            self._read[key] = record
        return self._read[key]

    def put(self, version: Version, record: RowRecord) -> None:
        """Keep a version's record."""
        key = record_key(version.exact)
        write_parquet(self.store_of(version.series), key, *record)
        self._read[key] = record

    def forget_all(self) -> None:
        """Take note that the stored records have been rewritten."""
        self._read.clear()

    def take_fingerprints(self, index: Index) -> Index:
        """Keep here the hashes of rows that release 0.3 left in the store, and return the index without them."""
        changed = []
        for version in index.versions:
            if (lineage := public_lineage(version, [self.store()])) != version.lineage:
                changed.append(version.but(lineage=lineage))
                if record := self.get(version):
                    self.put(version, record)
        return index.with_versions(changed)

    def prune(self, index: Index) -> None:
        """Delete the records of the versions whose weights are gone, unless a version descends from them."""
        needed = {vector for v in index.ancestry(v for v in index.versions if v.keeps_weights) for vector in v.ids}
        for version in index.versions:
            # The record of a version that a person retired says which rows they turned down.
            if (version.origin.withdrawn or not version.retired) and version.vector not in needed:
                self.store_of(version.series).delete(record_key(version.vector))


@dataclass(frozen=True)
class History:
    """An index, with the records of its versions."""

    index: Index = field(default_factory=Index)
    records: Records | None = None

    def versions(self, plan: Plan) -> list[Version]:
        """The versions behind the terms of a plan's own task, the largest term first."""
        weights = {(term.period, term.vector): term.weight for term in plan.terms}
        own = (v for v in self.index.versions if (v.domain, v.task) == (plan.domain, plan.task))
        return sorted((v for v in own if (v.period, v.vector) in weights), key=lambda v: -weights[v.period, v.vector])

    def lineage_records(self, versions: Iterable[Version]) -> list[RowRecord]:
        """The records of these versions and of all that they descend from, as far as they are known."""
        return list(filter(None, map(self.records.get, self.index.ancestry(versions)))) if self.records else []

    def seen(self, versions: Iterable[Version], by_later_heads: bool = True) -> Array:
        """The hashes of the texts that these versions, or any that they descend from, have learnt from.

        Without `by_later_heads`, a text counts only if the vector of its own period has learnt from it.
        """
        found = [np.zeros(0, np.uint64)]
        for record in self.lineage_records(versions):
            found.append(record.rows["text_hash"].to_numpy()[record.rows["trained"].to_numpy()])
            if by_later_heads:
                found.append(np.array(record.header.earlier_texts, np.uint64))
        return np.concatenate(found)

    def unrecorded(self, versions: Iterable[Version]) -> list[Version]:
        """The versions that a pipeline trained on rows that are not known here."""
        return [v for v in versions if v.origin.data_hash and not (self.records and self.records.get(v))]

    def profiles(self, plan: Plan, rows: int) -> list[Profile]:
        """What a classifier said of held-out rows: its own profile, then its ancestors', until they have so many."""
        own = self.versions(plan)
        found: list[Profile] = []
        for version in {v.vector: v for v in (*own, *self.index.ancestry(own[:1]))}.values():
            if sum(profile.rows for profile in found) >= rows or not self.records:
                break
            origin = Lineage.model_validate(public_lineage(version, [self.records.store()]))
            if origin.profile and origin.profile.accuracy is not None:
                found.append(origin.profile)
        return found

    def calibration(self, plan: Plan, rows: int) -> list[tuple[float, int, int]]:
        """How often a classifier was right at each confidence: on the rows that came after it, or on held-out ones."""
        for version in self.versions(plan)[:1] if self.records else ():
            with suppress(RegistryError, OSError):  # Whoever serves may have no right to the rows.
                data = self.records and self.records.store_of(version.series).read(CALIBRATION, Calibration.limit)
                if data and (found := Calibration.parse(data, CALIBRATION)).vector in (t.vector for t in plan.terms):
                    return found.bins
        return [each for profile in self.profiles(plan, rows) for each in profile.calibration]


def unseen(rows: Sequence[AnyRow], seen: Array) -> list[AnyRow]:
    """The rows whose texts have none of these hashes."""
    known = np.isin(np.array([text_hash(row["text"]) for row in rows], np.uint64), seen)
    return [row for row, dropped in zip(rows, known.tolist(), strict=True) if not dropped]
