"""A change to a series' labels. It is stored as evidence is, so it travels with push and pull."""

import hashlib
from collections.abc import Iterable
from functools import cached_property
from typing import ClassVar, Literal, TypeAlias

from pydantic import Field

from registry.values.documents import Document, is_none, parse_json
from registry.values.evidence import Evidence
from registry.values.labels import Blend, LabelMap, same_label
from registry.values.names import Digest
from registry.values.version import Series, now


class Relabelling(Document):
    """Some labels renamed, merged, retired or brought back. No vector changes."""

    newest_format: ClassVar[int] = 3
    format: Literal[2, 3] = 2  # type: ignore[assignment]
    series: Series
    rename: dict[str, str] = {}
    retire: tuple[str, ...] = ()
    restore: tuple[str, ...] = ()
    blends: dict[str, Blend] = {}
    created: str
    undoes: Digest | None = Field(default=None, exclude_if=is_none)
    """The id of a change that no longer counts. Deleting that would not survive a pull."""

    subject: ClassVar[str] = "change of labels"

    @cached_property
    def id(self) -> str:
        """The hash of the change's bytes."""
        return hashlib.sha256(self.to_bytes()).hexdigest()

    @property
    def summary(self) -> str:
        """What the change does, in words."""
        if self.undoes:
            return "A change of labels was undone."
        said = [f"{old} is now {new}." for old, new in self.rename.items()]
        return " ".join([*said, *(f"{x} is retired." for x in self.retire), *(f"{x} is back." for x in self.restore)])

    def undoing(self) -> "Relabelling":
        """The record that cancels it."""
        return Relabelling(format=3, series=self.series, undoes=self.id, created=now())

    def applied_to(self, before: LabelMap) -> LabelMap:
        """The labels after this change."""
        step = {same_label(old): new for old, new in self.rename.items()}
        step = {same_label(new): new for new in step.values()} | step
        after = LabelMap(names={old: step.get(same_label(new), new) for old, new in before.names.items()} | step)
        retired, restored = (
            {same_label(after.name(label)) for label in labels}
            for labels in ((*before.retired, *self.retire), self.restore)
        )
        blends = {after.name(label): blend for label, blend in before.blends.items()}
        # Heads from before an earlier merge into the same label still need that merge's blend.
        blends |= {" + ".join(blends[name].weights): blends[name] for name in self.blends if name in blends}
        blends |= self.blends
        return LabelMap(names=after.names, retired=tuple(sorted(retired - restored)), blends=blends)


SeriesRecord: TypeAlias = Evidence | Relabelling
"""What an index's `evidence` names."""


def parse_record(data: bytes, record_id: str) -> SeriesRecord:
    """Read evidence or a change of labels from the bytes of a blob."""
    origin = f"The evidence {record_id}"
    return (Relabelling if "rename" in parse_json(data, origin) else Evidence).parse(data, origin)


def label_changes(records: Iterable[SeriesRecord]) -> list[tuple[Relabelling, bool]]:
    """The changes among a series' records, oldest first, each with whether it was undone."""
    changes = sorted((r for r in records if isinstance(r, Relabelling)), key=lambda r: (r.created, r.id))
    undone = {change.undoes for change in changes}
    return [(change, change.id in undone) for change in changes if not change.undoes]


def label_map_of(records: Iterable[SeriesRecord]) -> LabelMap:
    """What all the changes among a series' records come to."""
    found = LabelMap()
    for change, undone in label_changes(records):
        found = found if undone else change.applied_to(found)
    return found
