"""The state of a registry as one value, and every change to it as a pure function."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from registry.values.choice import Choice
from registry.values.documents import MIB, Document, Value, is_none
from registry.values.names import Digest, fold
from registry.values.timeline import Timeline
from registry.values.version import Series, Slot, Version


class EvidenceRef(Value):
    """Evidence is a blob in the store; the index says which series it belongs to."""

    series: Series
    id: Digest


class Index(Document):
    """Every version of a registry, oldest first within each period, its choices, and the names of its evidence."""

    limit: ClassVar[int] = 64 * MIB
    newest_format: ClassVar[int] = 2
    format: Literal[1, 2] = 2  # type: ignore[assignment]

    versions: tuple[Version, ...] = ()
    evidence: tuple[EvidenceRef, ...] = ()
    choices: tuple[Choice, ...] = ()
    collection: str | None = Field(default=None, exclude_if=is_none)
    """In a bucket, a value that each `gc` makes anew."""

    @model_validator(mode="after")
    def _one_current_version_a_period(self) -> Self:
        for versions in self.slots.values():
            if sum(v.current for v in versions) > 1 or any(v.current and v.retired for v in versions):
                raise ValueError(f"{versions[0].name} has no single current version for {versions[0].period}")
        return self

    @cached_property
    def slots(self) -> dict[Slot, list[Version]]:
        """The versions of each period of each series."""
        slots = defaultdict(list)
        for version in self.versions:
            slots[version.slot].append(version)
        return dict(slots)

    @cached_property
    def series(self) -> dict[Series, list[Version]]:
        """Every version of each series."""
        series = defaultdict(list)
        for (key, _), versions in self.slots.items():
            series[key].extend(versions)
        return dict(series)

    @cached_property
    def objects(self) -> list[str]:
        """The ids of what the kept versions need, bases first."""
        kept = [version for version in self.versions if version.keeps_weights]
        return list(dict.fromkeys([*(v.base for v in kept), *(v.vector for v in kept)]))

    def ancestry(self, versions: Iterable[Version]) -> list[Version]:
        """These versions and all that they were finetuned from, as far as this index has them."""
        waiting = list(versions)
        found: dict[str, Version] = {}
        while waiting:
            if (version := waiting.pop()).vector not in found:
                found[version.vector] = version
                waiting += self._by_id.get((version.series, version.parent), ())
        return list(found.values())

    @cached_property
    def _by_id(self) -> dict[tuple[Series, str | None], list[Version]]:
        found = defaultdict[tuple[Series, str | None], list[Version]](list)
        for version in self.versions:
            for vector in version.ids:
                found[version.series, vector].append(version)
        return found

    def current(self, series: Series) -> Timeline:
        """The current version of each of a series' periods."""
        if series not in self._timelines:
            self._timelines[series] = Timeline.of(v for v in self.series.get(series, ()) if v.current)
        return self._timelines[series]

    @cached_property
    def _timelines(self) -> dict[Series, Timeline]:
        return {}

    def find(self, version: Version) -> Version | None:
        """This index's record of the same vector in the same slot."""
        return next((v for v in self.slots.get(version.slot, ()) if v.vector == version.vector), None)

    def with_versions(self, versions: Iterable[Version]) -> "Index":
        """Put in or replace versions. A current one takes over from its period's current version."""
        slots = dict(self.slots)
        for version in self._in_local_names(list(versions)):
            records = {v.vector: v for v in slots.get(version.slot, ())}
            if version.current:
                records = {vector: v.but(current=False) for vector, v in records.items()}
            slots[version.slot] = list({**records, version.vector: version}.values())
        return self.but(versions=[version for slot in slots.values() for version in slot])

    def with_evidence(self, references: Iterable[EvidenceRef]) -> "Index":
        """The index with this evidence too."""
        return self.but(evidence=list(dict.fromkeys((*self.evidence, *references))))

    def but(self, **parts: object) -> "Index":
        """The index with some fields changed."""
        return Index.model_validate(
            {"versions": self.versions, "evidence": self.evidence, "choices": self.choices} | parts
        )

    def only(self, series: Collection[Series]) -> "Index":
        """The part that is about some series."""
        return Index(
            versions=tuple(version for each in self.series if each in series for version in self.series[each]),
            evidence=tuple(reference for reference in self.evidence if reference.series in series),
            choices=tuple(choice for choice in self.choices if choice.series in series),
        )

    def changed_since(self, before: "Index") -> list[Version]:
        """The versions that are new, or differ."""
        return [version for version in self.versions if before.find(version) != version]

    @staticmethod
    def joined(parts: Sequence["Index"]) -> "Index":
        """One index from those of different series."""
        return Index(
            versions=tuple(version for part in parts for version in part.versions),
            evidence=tuple(reference for part in parts for reference in part.evidence),
            choices=tuple(choice for part in parts for choice in part.choices),
        )

    def _in_local_names(self, versions: Sequence[Version]) -> Iterable[Version]:
        """A base or variant keeps the name that it has here, and two bases never share one."""
        bases = {members[0].base: members[0].base_name for members in self.series.values()}
        variants = {series: members[0].variant for series, members in self.series.items()}
        for version in versions:
            if version.base not in bases:
                taken = fold(version.base_name) in map(fold, bases.values())
                distinct = f"{version.base_name[:50].rstrip('-')}-{version.base[:8]}"
                bases[version.base] = distinct if taken else version.base_name
            variant = variants.setdefault(version.series, version.variant)
            yield version.but(base_name=bases[version.base], variant=variant)
