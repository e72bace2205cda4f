"""`relabel`: list, rename, merge and retire a series' labels. Nothing is trained, and no vector changes."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from registry.backend import Backend
from registry.errors import InputError, some
from registry.planning.choices import plan_of
from registry.planning.query import Query
from registry.tasks import kind
from registry.tasks.labelled import Labelled
from registry.tasks.model import spec_of
from registry.values.display import Result
from registry.values.labels import Blend, LabelMap, same_label
from registry.values.names import suggestion
from registry.values.period import Period
from registry.values.relabelling import Relabelling
from registry.values.timeline import Timeline
from registry.values.version import now
from registry.weights.merge.heads import even_blend, output_tensors, relabelled
from registry.weights.tensor import Array

_LONG_ABSENCE = 3
"""In periods of the usual size."""


@dataclass(frozen=True)
class LabelRow:
    """One label of a series."""

    label: str
    status: str
    """`active`, `absent` from the last few periods, or `retired`."""
    rows: int
    """Those that were trained on."""
    first: str | None
    last: str | None
    formerly: str


@dataclass(frozen=True, repr=False)
class Labels(Result):
    """A series' labels, and what was just done to them."""

    labels: Sequence[LabelRow]
    remarks: Sequence[str]

    def to_dict(self) -> dict[str, Any]:
        return {"labels": self.records(), "notes": self.notes()}

    def records(self) -> list[dict[str, Any]]:
        return list(map(asdict, self.labels))

    def notes(self) -> list[str]:
        return list(self.remarks)


def relabel(
    backend: Backend, query: Query, rename: Mapping[str, str], retire: Sequence[str], restore: Sequence[str]
) -> Labels:
    """Record the changes, if there are any, and list the labels as they then stand."""
    planner = backend.planner()
    vectors = planner.choices(query).vectors
    series, before = vectors[0].series, planner.labels(vectors[0].series)
    heads = [spec_of(backend.objects.open(version.vector)).labels for version in vectors]
    if not (known := {same_label(before.name(label)): before.name(label) for labels in heads for label in labels}):
        raise InputError(f"{vectors[0].name} is no classifier, so it has no labels.")

    def present(label: object, also: Sequence[str] = ()) -> str:
        names = known | {same_label(name): name for name in also}
        if not (found := names.get(same_label(before.name(str(label))))):
            raise InputError(f"{query.task} has no label {label!r:.80}. {suggestion(str(label), known.values())}")
        return found

    pairs = {present(old): " ".join(str(new).split()) for old, new in rename.items()}
    change = Relabelling(
        series=series,
        rename={old: new for old, new in pairs.items() if old != new},
        retire=tuple(present(label, list(pairs.values())) for label in retire),
        restore=tuple(map(present, restore)),
        created=now(),
    )
    _check(change, before, bool(output_tensors(backend.objects.open(vectors.newest.vector).manifest)))
    if len((after := change.applied_to(before)).present(heads[-1])) < 2:
        raise InputError(f"That would leave {query.task} with fewer than two labels. Nothing is changed.")
    if after != before:
        change = change.model_copy(update={"blends": _blends(backend, vectors, after)})
        backend.record([change])
    said = [f"{change.summary} No vector has changed; run any backtest again."] * (after != before)
    return Labels(_rows(vectors, after, list(known.values())), [*said, *absences(vectors, after)])


def absences(vectors: Timeline, changes: LabelMap) -> list[str]:
    """Names the labels that no recent period has had. Rare ones skip periods, so retiring one is for the owner."""
    absent = [row.label for row in _rows(vectors, changes, ()) if row.status == "absent"]
    advice = f"If they are gone for good, run `tvec labels {vectors[0].task} --retire LABEL`." if absent else ""
    return [f"The last {_LONG_ABSENCE} periods had no row of {some(absent)}. {advice}"] * bool(absent)


def _check(change: Relabelling, before: LabelMap, has_head: bool) -> None:
    if change.rename and not has_head:
        raise InputError(
            "This model writes its labels as words, so it has to learn a new name. Train it with `labels`."
        )
    renamed = {same_label(old): same_label(new) for old, new in change.rename.items()}
    for old, new in change.rename.items():
        if not new:
            raise InputError(f"The new name of {old!r} is empty. To switch a label off, retire it.")
        if renamed.get(same_label(new), same_label(new)) != same_label(new):
            raise InputError(f"{new!r} is both a new name and an old one, so rows that have it could mean either.")
        if same_label(before.name(new)) not in (same_label(new), same_label(old)):
            raise InputError(
                f"{new!r} is a former name of {before.name(new)!r}, and still stands for that in your rows."
            )
        if retired := list(filter(before.is_retired, (old, new))):
            raise InputError(f"{retired[0]!r} is retired. Restore it first.")


def _rows(vectors: Timeline, changes: LabelMap, known: Sequence[str]) -> list[LabelRow]:
    rows, periods = Counter(dict.fromkeys(map(changes.name, known), 0)), defaultdict[str, list[str]](list)
    for version in vectors:
        for label, count in version.origin.label_rows.items():
            rows[changes.name(label)] += count
            periods[changes.name(label)] += [version.period] * bool(count)
    recent = [v.period for v in vectors if v.origin.label_rows and v.origin.pace == 1][-_LONG_ABSENCE:]

    def row(label: str) -> LabelRow:
        own = periods[label]
        absent = len(recent) == _LONG_ABSENCE and own and Period.parse(own[-1]) < Period.parse(recent[0])
        formerly = ", ".join(old for old, new in changes.names.items() if new == label and old != same_label(label))
        status = "retired" if changes.is_retired(label) else "absent" if absent else "active"
        return LabelRow(label, status, rows[label], own[0] if own else None, own[-1] if own else None, formerly)

    return [row(label) for label, _ in rows.most_common()]


def _blends(backend: Backend, vectors: Timeline, changes: LabelMap) -> dict[str, Blend]:
    """For each merged label of the newest head, the blend that comes closest to adding its members' probabilities."""
    history, newest = backend.history(), vectors.newest
    spec = spec_of(backend.objects.open(newest.vector))
    task, held_out = kind(spec.kind), history.held_out(plan_of(newest), spec.labels)
    groups = {name: [x for x in spec.labels if changes.name(x) == name] for name in changes.present(spec.labels)}
    if not (held_out and isinstance(task, Labelled)):
        return {}
    return {name: _fitted(task, spec.labels, own, held_out.logits) for name, own in groups.items() if len(own) > 1}


def _fitted(task: Labelled, labels: Sequence[str], members: Sequence[str], logits: Array) -> Blend:
    """A head's logits are linear in the text's features, and the logarithm of a sum of probabilities is not."""
    from scipy.optimize import minimize

    keys, start = list(map(same_label, members)), even_blend(members)
    names, chances = dict.fromkeys(keys, members[0]), task.probabilities(logits)
    order = [same_label(label) for label in LabelMap(names=names).present(labels)]
    owners = [names.get(same_label(label), label) for label in labels]
    wanted = (chances @ np.equal.outer(list(map(same_label, owners)), order)).clip(max=1)
    even = np.array([*start.weights.values(), start.shift])

    def blend(numbers: Array) -> Blend:
        return Blend(weights=dict(zip(keys, numbers[:-1].round(12).tolist(), strict=True)), shift=float(numbers[-1]))

    def loss(numbers: Array) -> float:
        merged = relabelled(logits.T, labels, LabelMap(names=names, blends={members[0]: blend(numbers)}), constant=True)
        return float(
            0.1 * np.square(numbers - even).sum()
            - task.log_likelihood(np.array([merged[key] for key in order]).T, wanted).sum()
        )

    return blend(minimize(loss, even, options={"eps": 1e-5}).x.round(4))
