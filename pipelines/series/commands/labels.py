"""`relabel`: list, rename, merge and retire a series' labels. No vector changes."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pipelines.data.split import Summary
from pipelines.project.splitting import ROWS_FOR_A_CLASS
from pipelines.project.yaml_files import read_yaml
from pipelines.series.commands.blends import blends_for
from pipelines.series.commands.decisions import after_decision, entry_for_labels
from pipelines.series.journal.entries import Decided, Entry
from pipelines.series.opened import OpenSeries
from pipelines.series.opening import enter, follow
from pipelines.training.head_rows import RECENT_PERIODS
from registry.data.settings import Section, valid
from registry.errors import InputError, some
from registry.tasks.model import spec_of
from registry.values.display import Result
from registry.values.labels import LabelMap, same_label
from registry.values.names import suggestion
from registry.values.period import Period
from registry.values.relabelling import Relabelling, label_map_of
from registry.values.version import now
from registry.weights.merge.heads import output_tensors


class LabelRules(Section):
    """Changes of labels, as a user gives them."""

    rename: dict[str, str] = {}
    retire: tuple[str, ...] = ()
    restore: tuple[str, ...] = ()

    @staticmethod
    def in_file(path: Path) -> "LabelRules":
        """The rules in a YAML file."""
        if not path.is_file():
            raise InputError(f"There is no file {path}.")
        return valid(LabelRules, read_yaml(path) or {})


@dataclass(frozen=True)
class LabelRow:
    """One label of a series."""

    label: str
    status: str
    """`active`, `absent` from the last few periods, `retired`, or `waiting` for enough rows to become a class."""
    rows: int
    """The rows that were trained on; for a label that no head has, the rows that are kept."""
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


def relabel(series: OpenSeries, typed: LabelRules, filed: LabelRules, dry_run: bool) -> Labels:
    """Record some changes, and list the labels as they then stand. Only `filed` rules may name labels not yet seen."""
    if not (head := series.head_labels()):
        raise InputError(f"{series.task.name} has no current classifier, so it has no labels.")
    undone, renames = _renames_to_undo(series, [*typed.restore, *filed.restore])
    before = label_map_of(c for c, arrival in series.relabellings if arrival.status == "accepted" and c not in undone)
    known = {same_label(name): name for name in _label_rows(series, before)}
    seen = set(known)
    known |= {
        same_label(name): name
        for name in map(before.name, (*renames, *typed.rename.values()))
        if same_label(name) not in known
    }

    def present(label: str) -> str:
        return known.get(same_label(before.name(label)), before.name(label))

    for label in (*typed.rename, *typed.retire, *typed.restore):
        if same_label(present(label)) not in (seen if label in typed.rename else known):
            raise InputError(
                f"{series.task.name} has no label {label!r:.80}. {suggestion(label, known.values())} "
                "A rule for a label that is yet to come goes in a file: --file."
            )
    pairs = {present(old): " ".join(new.split()) for old, new in (renames | filed.rename | typed.rename).items()}
    change = Relabelling(
        series=series.key,
        rename={old: new for old, new in pairs.items() if old != new},
        retire=tuple(map(present, (*(x for c in undone for x in c.retire), *filed.retire, *typed.retire))),
        restore=tuple(map(present, (*(x for c in undone for x in c.restore), *filed.restore, *typed.restore))),
        created=now(),
    )
    _check(change, before, bool(output_tensors(series.backend.objects.open(series.current.newest.vector).manifest)))
    if len((after := change.applied_to(before)).present(head)) < 2:
        raise InputError(f"That would leave {series.task.name} with fewer than two labels. Nothing is changed.")
    remarks = [change.summary] if after != before or undone else []
    if unseen := [label for label in (*filed.rename, *filed.retire) if same_label(present(label)) not in seen]:
        remarks.append(f"No row has had {some(unseen)} yet. The rules apply when one does.")
    if dry_run:
        return Labels(_rows(series, after), [*remarks, "This was a dry run: nothing was changed."])
    entries: list[Entry] = [Decided(batch=own.batch, status="undone") for c, own in series.relabellings if c in undone]
    if after != before:
        entries.append(entry_for_labels(series, change.model_copy(update={"blends": blends_for(series, after)})))
    enter(series, *entries)
    if undone:
        remarks += after_decision(series, "labels", "The labels are apart again.").notes()
    elif entries:
        follow(series)
    return Labels(_rows(series, after), [*remarks, *remarks_on_labels(series)])


def remarks_on_labels(series: OpenSeries) -> list[str]:
    """Names the labels that recent periods lack, since retiring one is for the owner, and those with too few rows."""
    rows = _rows(series, series.changes) if series.kind.answer == "label" else []
    remarks = []
    if absent := [row.label for row in rows if row.status == "absent"]:
        remarks.append(
            f"The last {RECENT_PERIODS} periods had no row of {some(absent)}. "
            f"If they are gone for good, run `tvec labels {series.task.name} --retire LABEL`."
        )
    if rare := [row.label for row in rows if row.status == "waiting" and row.rows < ROWS_FOR_A_CLASS]:
        remarks.append(f"Kept, but no class until they have {ROWS_FOR_A_CLASS} rows: {some(rare)}.")
    return remarks


def _renames_to_undo(series: OpenSeries, restored: Sequence[str]) -> tuple[list[Relabelling], dict[str, str]]:
    """The changes that restoring these former names undoes, and those changes' other renames."""
    keys = {same_label(label) for label in restored if not series.changes.is_retired(label)}
    standing = (change for change, arrival in series.relabellings if arrival.status == "accepted")
    undone = [change for change in standing if not keys.isdisjoint(map(same_label, change.rename))]
    return undone, {old: new for c in undone for old, new in c.rename.items() if same_label(old) not in keys}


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
                f"{new!r} is a former name of {before.name(new)!r}, and still stands for that in your rows. "
                "To part the two again, restore it."
            )
        if retired := list(filter(before.is_retired, (old, new))):
            raise InputError(f"{retired[0]!r} is retired. Restore it first.")


def _trained_rows(series: OpenSeries, changes: LabelMap) -> Counter[str]:
    """The labels of the current heads by their present names, with the rows that they were trained on."""
    rows = Counter[str]()
    for version in series.current:
        counts: Mapping[str, int] = version.origin.label_rows or dict.fromkeys(
            spec_of(series.drafts.open(version.vector)).labels, 0
        )
        for label, count in counts.items():
            rows[changes.name(label)] += count
    return rows


def _label_rows(series: OpenSeries, changes: LabelMap) -> Counter[str]:
    """The labels of the current heads, and those that only kept rows have, with their numbers of rows."""
    rows = _trained_rows(series, changes)
    trained = set(map(same_label, rows))
    for label, count in Summary.of(series.rows().table, series.kind.cleaner).labels.items():
        if same_label(changes.name(label)) not in trained:
            rows[changes.name(label)] += count
    return rows


def _rows(series: OpenSeries, changes: LabelMap) -> list[LabelRow]:
    classes = _trained_rows(series, changes)
    periods = defaultdict[str, list[str]](list)
    for version in series.current:
        for label in (label for label, count in version.origin.label_rows.items() if count):
            periods[changes.name(label)].append(version.period)
    recent = [v.span for v in series.current if v.origin.label_rows and v.origin.lr_scale == 1][-RECENT_PERIODS:]

    def row(label: str, count: int) -> LabelRow:
        own = periods[label]
        status = "active" if label in classes else "waiting"
        if changes.is_retired(label):
            status = "retired"
        elif len(recent) == RECENT_PERIODS and own and Period.parse(own[-1]) < recent[0]:
            status = "absent"
        formerly = ", ".join(old for old, new in changes.names.items() if new == label and old != same_label(label))
        return LabelRow(label, status, count, own[0] if own else None, own[-1] if own else None, formerly)

    return [row(label, count) for label, count in _label_rows(series, changes).most_common()]
