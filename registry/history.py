"""What a series' versions remember of their rows, and what follows from that for a sum of them."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np

from registry.errors import DamagedError, warn
from registry.rows.fingerprints import Fingerprints
from registry.rows.sampling import AnyRow, text_hash
from registry.store.objects import Store
from registry.tasks.reference import HeldOut, Reference
from registry.values.index import Index
from registry.values.plan import Plan
from registry.values.version import Version
from registry.weights.tensor import Array

_ENOUGH_ROWS = 100
Stored = TypeVar("Stored", Fingerprints, Reference)


class History:
    """An index, with the records that its versions name."""

    def __init__(self, index: Index | None = None, store: Callable[[], Store] | None = None) -> None:
        self.index, self._store = index or Index(), store

    def versions(self, plan: Plan) -> list[Version]:
        """Those behind the terms of a plan's own task, the largest term first."""
        weights = {(term.period, term.vector): term.weight for term in plan.terms}
        own = (v for v in self.index.versions if (v.domain, v.task) == (plan.domain, plan.task))
        return sorted((v for v in own if (v.period, v.vector) in weights), key=lambda v: -weights[v.period, v.vector])

    def fingerprints(self, version: Version) -> Fingerprints | None:
        """Those of a version's period. An imported one has none, nor has one that an earlier release trained."""
        return self._read(Fingerprints, version.origin.fingerprints)

    def reference(self, version: Version) -> Reference | None:
        """A version's held-out rows."""
        return self._read(Reference, version.origin.reference)

    def seen(self, versions: Iterable[Version]) -> Array:
        """The hashes of the texts that these versions, or any that they descend from, were trained on."""
        records = filter(None, map(self.fingerprints, self.index.ancestry(versions)))
        return np.concatenate([np.zeros(0, np.uint64), *(record.trained for record in records)])

    def held_out(self, plan: Plan, labels: Sequence[str]) -> HeldOut | None:
        """What a classifier, or the closest one on record, said of held-out rows. Few are added to from its past."""
        own, parts = self.versions(plan), list[HeldOut]()
        weights = {term.period: term.weight for term in plan.terms if term.task == plan.task}
        for version in {v.vector: v for v in (*own, *self.index.ancestry(own[:1]))}.values():
            if sum(len(part.truth) for part in parts) >= _ENOUGH_ROWS:
                break
            if (reference := self.reference(version)) and reference.outputs:
                parts.append(HeldOut.of(reference, weights, labels, plan.labels))
        found = HeldOut(*map(np.concatenate, zip(*parts, strict=True))) if parts else None
        return found if found and len(found.truth) else None

    def _read(self, model: type[Stored], blob: str | None) -> Stored | None:
        if not (blob and self._store):
            return None
        try:
            return _parsed(model, self._store(), blob)  # type: ignore[return-value]
        except DamagedError as error:
            warn(f"A version's rows are not known. {error}")
            return None


def unseen(rows: Sequence[AnyRow], seen: Array) -> list[AnyRow]:
    """The rows whose texts have none of these hashes."""
    known = np.isin(np.array([text_hash(row["text"]) for row in rows], np.uint64), seen)
    return [row for row, dropped in zip(rows, known.tolist(), strict=True) if not dropped]


@lru_cache(maxsize=512)
def _parsed(model: type[Fingerprints | Reference], store: Store, blob: str) -> Fingerprints | Reference:
    return model.parse(store.small_blob(blob), f"The record {blob}")
