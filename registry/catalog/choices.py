"""Record what changed in an index as choices, and merge two indexes by their choices alone. All of it is pure."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Literal, TypeAlias

from registry.errors import ConflictError, some
from registry.values.choice import Answers, Choice, Question, answers_in, place_of, standing
from registry.values.index import Index
from registry.values.version import Series, Version, author, now

Side: TypeAlias = Literal["target", "incoming"]


def recorded(index: Index, **cause: str | None) -> Index:
    """The index with a new choice for each question on which its versions and its choices disagree.

    `cause` is the `why` or the `entry` of those choices.
    """
    heads = standing(index.choices)
    answers = dict.fromkeys(heads) | answers_in(index.versions)
    changed = {
        question: answer
        for question, answer in answers.items()
        if {choice.value for choice in heads.get(question, ())} != {answer}
    }
    return index.but(choices=[*index.choices, *_made(changed, index.choices, **cause)]) if changed else index


def merged(target: Index, incoming: Index, winner: Side | None = None) -> Index:
    """`target` with the versions, evidence and choices of `incoming`. `winner` settles conflicts with new choices."""
    choices = _distinct([*target.choices, *incoming.choices])
    values = {question: {choice.value for choice in heads} for question, heads in standing(choices).items()}
    answers = {question: next(iter(found)) for question, found in values.items() if len(found) == 1}
    versions = _in_order(_united(target, incoming), choices)
    wanted = answers_in((target if winner == "target" else incoming).versions)
    settled = {question: wanted.get(question) for question in values.keys() - answers.keys()}
    provisional = answers | settled
    for version in versions:
        current: Question = (version.series, "current", version.period)
        # One side has promoted a version, and the other has retired it.
        if _serves_retired(version, provisional):
            settled[current] = wanted.get(current)
            if chosen := settled[current]:
                settled[version.series, "status", f"{version.period} {chosen}"] = "kept"
    if settled and not winner:
        names = {version.series: version.name for version in versions}
        contested = {f"{names.get(series)} for {subject.split()[0]}" for series, _, subject in settled}
        raise ConflictError(
            f"Conflict: both registries changed {some(sorted(contested))}. Nothing was changed. "
            "Repeat with --ours to keep the local choice, or --theirs for the remote one."
        )
    index = Index(versions=_decided(versions, answers | settled), choices=(*choices, *_made(settled, choices)))
    return index.with_evidence(ref for ref in (*target.evidence, *incoming.evidence) if ref.series in index.series)


def settled_by_push(ours: Index, theirs: Index, both: Index) -> Index:
    """A registry that has won a conflict, with the choices that say so. Its next choice then replaces those."""
    known = {choice.id for choice in (*ours.choices, *theirs.choices)}
    settled = {choice.question for choice in both.choices if choice.id not in known}
    adopted = (choice for choice in both.choices if choice.question in settled)
    return ours.but(choices=_distinct([*ours.choices, *adopted]))


def in_order_of_arrival(index: Index) -> list[Version]:
    """An index's versions, oldest first. The order is the same in every registry."""
    return _in_order(index.versions, index.choices)


def _distinct(choices: Iterable[Choice]) -> list[Choice]:
    """Each choice once. Two copies of a first choice, from before choices were recorded, may know more or less."""
    found: dict[str, Choice] = {}
    for choice in choices:
        found[choice.id] = max(found.get(choice.id, choice), choice, key=lambda copy: len(copy.replaces))
    return list(found.values())


def _serves_retired(version: Version, answers: Answers) -> bool:
    is_current = answers.get((version.series, "current", version.period)) == version.vector
    return is_current and answers.get((version.series, "status", place_of(version))) == "retired"


def _made(answers: Answers, known: Iterable[Choice], **cause: str | None) -> list[Choice]:
    """A choice for each answer, which replaces all that stands for its question."""
    heads = standing(known)
    orders = Counter[Series]()
    for choice in known:
        orders[choice.series] = max(orders[choice.series], choice.order)
    made = []
    for question, value in answers.items():
        series, kind, subject = question
        orders[series] += 1
        made.append(
            Choice(
                id=uuid.uuid4().hex,
                series=series,
                kind=kind,
                subject=subject,
                value=value,
                replaces=tuple(choice.id for choice in heads.get(question, ())),
                order=orders[series],
                by=author(),
                time=now(),
                **cause,
            )
        )
    return made


def _united(target: Index, incoming: Index) -> tuple[Version, ...]:
    """The versions of both sides, with the target's names, numbers and runs. A new one has no weights there yet."""
    versions = []
    for version in incoming.versions:
        if own := target.find(version):
            versions.append(own.but(lineage=own.lineage | version.lineage, created=min(own.created, version.created)))
        else:
            versions.append(version.but(number=None, run=None, absent="not pulled", current=False))
    return target.with_versions(versions).versions


def _in_order(versions: Iterable[Version], choices: Iterable[Choice]) -> list[Version]:
    first: dict[Question, int] = {}
    for choice in choices:
        first[choice.question] = min(choice.order, first.get(choice.question, choice.order))
    return sorted(versions, key=lambda v: (first.get((v.series, "status", place_of(v)), 0), v.created, v.vector))


def _decided(versions: Iterable[Version], answers: Answers) -> tuple[Version, ...]:
    aliases = defaultdict(list)
    for (series, kind, name), place in answers.items():
        if kind == "alias":
            aliases[series, place].append(name)
    return tuple(
        version.but(
            current=answers.get((version.series, "current", version.period)) == version.vector,
            retired=answers.get((version.series, "status", place_of(version))) == "retired",
            aliases=tuple(sorted(aliases[version.series, place_of(version)])),
        )
        for version in versions
    )
