"""The journal and the registry: what people chose there is entered here, and then the registry follows."""

from collections.abc import Iterator
from typing import Any

from pipelines.series.journal.entries import Entry, Retired, Served, Trained
from pipelines.series.journal.state import State
from registry.values.choice import Choice, standing
from registry.values.index import Index
from registry.values.lineage import Lineage
from registry.values.period import Period
from registry.values.version import Version


def foreign_entries(state: State, index: Index) -> list[str]:
    """The entries that a series' standing choices name, and that this journal lacks."""
    return sorted({choice.entry for choice in _standing(index) if choice.entry} - state.known)


def unentered(state: State, index: Index, adopting: bool = False) -> Iterator[Entry]:
    """An entry for each choice that a person has made in a series since the journal last looked.

    With `adopting`, what another journal chose counts as a person's choice.
    """
    for choice in sorted(_standing(index), key=lambda choice: (Period.parse(choice.subject.split()[0]), choice.order)):
        if choice.id in state.known or (choice.entry and (not adopting or choice.entry in state.known)):
            continue
        period, _, vector = choice.subject.partition(" ")
        version = next((v for v in index.slots[choice.series, period] if v.vector == (vector or choice.value)), None)
        own = state.periods[period]
        who: dict[str, Any] = {"period": period, "choice": choice.id, "by": choice.by, "note": choice.why}
        if choice.kind == "current":
            if version and not own.find(version.exact):
                yield introduced(version, index)
            yield Served(vector=version.exact if version else None, **who)
        elif choice.value == "retired" and own.find(vector):
            yield Retired(vector=vector, **who)


def introduced(version: Version, index: Index) -> Trained:
    """The entry for a version whose rows are not in hand."""
    return Trained(period=version.period, vector=version.exact, parent=exact_id(version.parent, index), outcome="known")


def exact_id(vector: str | None, index: Index) -> str | None:
    """How the journal names a vector: a compact form stands for the exact one."""
    return next((version.exact for version in index.versions if version.vector == vector), vector)


def followed(state: State, index: Index) -> list[Version]:
    """The versions of a series that have to change for the registry to serve what the journal says."""
    erased = {vector for forgot in state.forgotten for vector in forgot.vectors}
    changed = []
    for (_, period), versions in index.slots.items():
        own = state.periods[period]
        forms = [v for v in versions if own.live and v.exact == own.live.vector and v.absent != "freed"]
        served = max(forms, key=lambda version: (version.current, not version.retired), default=None)
        for version in versions:
            known = own.find(version.exact)
            if version is served:
                wanted = _staged_for(version, None).but(current=True, retired=False)
            elif version.current and own.live and not served:
                continue  # It goes on serving until the live version is made again.
            elif state.is_erased(known) if known else version.exact in erased:
                wanted = _withdrawn(version, "It has learnt from rows that were forgotten.").but(aliases=())
            elif (retired := own.retired.get(version.exact)) and not retired.choice:
                wanted = _withdrawn(version, retired.note)
            elif dismissed := own.dismissed.get(version.exact):
                wanted = _staged_for(version, dismissed.note).but(current=False)
            else:
                wanted = version.but(current=False)
            if wanted != version:
                changed.append(wanted)
    return changed


def _staged_for(version: Version, reason: str | None) -> Version:
    return version if version.origin.staged == reason else version.noting(Lineage(staged=reason))


def _withdrawn(version: Version, reason: str | None) -> Version:
    return version.noting(Lineage(withdrawn=reason)).but(current=False, retired=True)


def _standing(index: Index) -> list[Choice]:
    return [choice for heads in standing(index.choices).values() for choice in heads if choice.kind != "alias"]
