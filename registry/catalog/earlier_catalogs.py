"""Catalogs and pushed indexes from before choices were recorded, and the first choices that they are given.

The ids of those choices follow from their content, so registries that are upgraded apart agree on them.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from registry.errors import DamagedError
from registry.store.files import read_at_most
from registry.store.objects import Store
from registry.values.choice import Answers, Choice, Question, answers_in
from registry.values.documents import Document, digest
from registry.values.index import Index
from registry.values.lineage import EARLIER_KEYS, present_keys

EARLIER_TAGS = ("base", "base_id", "vector_id", "variant", "retired", "created", "lineage", "run_id", "details")


def details_in_tags(tags: Mapping[str, str], run: str | None) -> dict[str, Any]:
    """The details of a model version whose tags have format 1 or 2."""
    if "details" in tags:
        return dict(json.loads(tags["details"]))
    return {
        "base": tags["base_id"],
        "base_name": tags["base"],
        "variant": tags.get("variant"),
        "retired": json.loads(tags["retired"]),
        "created": tags.get("created", ""),
        "lineage": json.loads(tags["lineage"]),
        "run": tags.get("run_id") or run or None,
    }


class EarlierLedger(Document):
    """The copy of one model that releases 0.3 and 0.4 kept."""

    limit: ClassVar[int] = Index.limit

    name: str
    workspace: str = ""
    server: str = ""
    changes: int = 0
    stamped: bool = False
    index: Index = Index()


def earlier_ledgers(store: Store, keys: Iterable[str] | None = None) -> dict[str, EarlierLedger]:
    """The copies under some keys, or all of a store's."""
    found = {}
    for key in store.listing("ledgers/") if keys is None else keys:
        if key.endswith(".json") and (data := store.read(key, EarlierLedger.limit)):
            found[key] = EarlierLedger.unseal(data, f"The ledger {key} in {store}", "Restore it, or delete it.")
    return found


@dataclass
class EarlierCatalog:
    """What an earlier release has left of one catalog, beside MLflow."""

    store: Store
    created: Mapping[str, int]
    """When each model that MLflow lists was created. In a folder that is 0."""
    server: str
    workspace: str

    def ledgers(self, only_listed: bool = False) -> dict[str, EarlierLedger]:
        """The copies of the listed models, and of those that MLflow has lost, by key."""
        keys = {name: f"ledgers/{digest([name, time])}.json" for name, time in self.created.items()}
        return {
            key: old
            for key, old in earlier_ledgers(self.store, keys.values() if only_listed else None).items()
            if keys.get(old.name, key if (old.server, old.workspace) == (self.server, self.workspace) else None) == key
        }

    def with_first_choices(self, index: Index) -> Index:
        """A series with its first choices.

        An answer replaces what was last exchanged. If it is still just that, it gives way to any that was pushed since.
        """
        choices = []
        for question, value in _all_answers(index).items():
            seen = {answers[question] for answers in self._exchanged if question in answers}
            choices.append(_first_choice(question, value, () if seen == {value} else {*seen, value}, seen != {value}))
        return index.but(choices=choices)

    def delete(self, was_upgraded: bool) -> None:
        """Delete it all, once the ledger has what it said."""
        with suppress(DamagedError):
            if (copies := self.ledgers()) or was_upgraded:
                for key in (*self.store.listing("remotes/"), *copies):
                    self.store.delete(key)

    @cached_property
    def _exchanged(self) -> list[Answers]:
        """What the registry last agreed on with each bucket."""
        found = []
        for key in self.store.listing("remotes/"):
            with suppress(DamagedError):
                found.append(_all_answers(Index.unseal(self.store.read(key, Index.limit) or b"", key, "")))
        return found


def with_present_names(index: Index) -> Index:
    """An index whose lineages have the keys that this release reads."""
    renamed = [v for v in index.versions if not EARLIER_KEYS.keys().isdisjoint(v.lineage)]
    return index.with_versions(v.but(lineage=present_keys(v.lineage)) for v in renamed) if renamed else index


def unfinished_write(journal: Path) -> Index | None:
    """The changes that a killed command left in a folder's `journal.json`. They count."""
    with suppress(FileNotFoundError):
        return Index.unseal(read_at_most(journal, Index.limit), journal, "Delete it and repeat the last command.")
    return None


def with_pushed_choices(index: Index) -> Index:
    """A pushed index of format 1, oldest version first, with its first choices."""
    choices = []
    for question, value in _all_answers(index).items():
        series, kind, subject = question
        vectors = [version.vector for version in index.slots.get((series, subject), ())]
        possible = {"kept", "retired"} if kind == "status" else {None, *vectors}
        choices.append(_first_choice(question, value, possible - {value}, is_local=False))
    return index.but(versions=sorted(index.versions, key=lambda version: version.created), choices=choices)


def _all_answers(index: Index) -> Answers:
    """A period whose current version was retired has an answer too. One with only staged versions has none."""
    vacated: list[Question] = [(v.series, "current", v.period) for v in index.versions if v.retired]
    return dict.fromkeys(vacated) | answers_in(index.versions)


def _first_choice(question: Question, value: str | None, instead_of: Iterable[str | None], is_local: bool) -> Choice:
    """An answer that a registry and a bucket agreed on has one id in both."""
    series, kind, subject = question

    def id_of(answer: object) -> str:
        return digest([series.model_dump(), kind, subject, answer])[:32]

    replaces = tuple(sorted(map(id_of, instead_of)))
    own = id_of([value, replaces] if is_local else value)
    return Choice(id=own, series=series, kind=kind, subject=subject, value=value, replaces=replaces)
