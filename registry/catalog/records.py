"""How an index is spelled in MLflow: a model for each series, a version for each vector, an alias for each period."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import ValidationError

from registry.errors import InputError, StoreError
from registry.values.documents import first_problem
from registry.values.index import EvidenceRef, Index
from registry.values.period import Period
from registry.values.version import Series, Version

EVIDENCE_TAG = "evidence."
MODEL_TAG = "time_vectors_format"


@dataclass(frozen=True)
class Snapshot:
    """A catalog at one moment."""

    index: Index = field(default_factory=Index)
    faults: Mapping[Series, str] = field(default_factory=dict)
    """Series that an edit in the MLflow UI has left without a meaning."""


class Catalog(ABC):
    """What says which versions there are, and which are current."""

    @abstractmethod
    def read(self, tasks: Collection[str] = ()) -> Snapshot:
        """The catalog as it is now. Given some tasks, it may leave out the others."""

    @abstractmethod
    def write(self, changes: Index) -> None:
        """Record some changes. The caller holds the store's lock."""


class VersionRecord(NamedTuple):
    """A model version, as MLflow has it."""

    number: int
    run: str | None
    tags: Mapping[str, str]


class ModelRecord(NamedTuple):
    """A registered model, as MLflow has it."""

    name: str
    tags: Mapping[str, str]
    aliases: Mapping[str, int]
    versions: list[VersionRecord]


def tags_of(version: Version) -> dict[str, str]:
    """A version as the tags of a model version."""
    return {
        "domain": version.domain,
        "task": version.task,
        "period": version.period,
        "base": version.base_name,
        "base_id": version.base,
        "vector_id": version.vector,
        "created": version.created,
        "retired": json.dumps(version.retired),
        "lineage": json.dumps(version.lineage),
        **({"variant": version.variant} if version.variant else {}),
        **({"run_id": version.run} if version.run else {}),
    }


def description(version: Version, period: str) -> str:
    """The line of Python that loads a version."""
    variant = f', variant="{version.variant}"' if version.variant else ""
    return (
        f'`registry.resolve(task="{version.task}", period="{period}", domain="{version.domain}", '
        f'base="{version.base_name}"{variant})`'
    )


def snapshot_of(models: Iterable[ModelRecord]) -> Snapshot:
    """What MLflow's records mean."""
    versions: list[Version] = []
    evidence: list[EvidenceRef] = []
    faults: dict[Series, str] = {}
    misnamed: dict[Series, str] = {}
    for model in models:
        if model.tags.get(MODEL_TAG, "1") != "1":
            raise StoreError(
                f"The model {model.name} has format {model.tags[MODEL_TAG]}, and this release reads format 1. "
                "Upgrade time-vectors."
            )
        own = {}
        for record in sorted(model.versions, key=lambda record: record.number):
            if "vector_id" in record.tags:
                version = _version(model, record)
                if version.name == model.name:
                    own[record.number] = version
                else:
                    misnamed[version.series] = (
                        f"The MLflow model {version.name} was renamed to {model.name}. Rename it back."
                    )
        if not own:
            continue
        series = next(iter(own.values())).series
        for alias, number in model.aliases.items():
            if _is_period(alias) and (fault := _alias_fault(alias, own.get(number))):
                faults[series] = (
                    f"The alias {alias} of {model.name} is on version {number}, which {fault}. "
                    f'Move it in the MLflow UI, or run `tvec promote "{series.task}, {alias}"`.'
                )
        # Of two versions with one vector and period, the one with the alias counts.
        versions += {(v.period, v.vector): v for v in sorted(own.values(), key=lambda v: v.current)}.values()
        tagged = (tag.removeprefix(EVIDENCE_TAG) for tag in sorted(model.tags) if tag.startswith(EVIDENCE_TAG))
        evidence += [EvidenceRef(series=series, id=evidence_id) for evidence_id in tagged]
    index = Index(versions=tuple(sorted(versions, key=lambda v: v.number or 0)), evidence=tuple(evidence))
    # A copy of a version under another name is harmless while the original is there.
    return Snapshot(index, {series: fault for series, fault in misnamed.items() if series not in index.series} | faults)


def _version(model: ModelRecord, record: VersionRecord) -> Version:
    tags = record.tags
    retired = tags.get("retired") == "true"
    try:
        return Version(
            domain=tags["domain"],
            task=tags["task"],
            base=tags["base_id"],
            base_name=tags["base"],
            variant=tags.get("variant"),
            period=tags["period"],
            vector=tags["vector_id"],
            current=model.aliases.get(tags["period"]) == record.number and not retired,
            retired=retired,
            created=tags.get("created", ""),
            lineage=json.loads(tags.get("lineage", "{}")),
            number=record.number,
            run=tags.get("run_id") or record.run or None,
        )
    except (KeyError, ValueError) as error:
        problem = first_problem(error) if isinstance(error, ValidationError) else repr(error)
        raise StoreError(
            f"The tags of version {record.number} of {model.name} were edited ({problem}). "
            "Restore them in the MLflow UI."
        ) from None


def _alias_fault(alias: str, version: Version | None) -> str | None:
    if version is None:
        return "is not a vector of this series"
    return f"is for {version.period}" if version.period != alias else "is retired" if version.retired else None


def _is_period(alias: str) -> bool:
    """Other aliases are the user's own."""
    with suppress(InputError):
        return Period.parse(alias).name == alias
    return False
