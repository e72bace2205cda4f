"""The period and the split that a file's name gives."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from registry.errors import InputError, some, warn
from registry.tables.read import looks_like_a_table
from registry.values.period import Period

SPLITS = ("train", "validation", "test")
_FIELDS = {
    "period": r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:[0-3]\d)?"
    r"|[12]\d{3}(?:[-_](?:[12]\d{3}|[Qq]\d|[Ww]\d\d?|\d\d?(?:[-_]\d\d?)?)|[Qq]\d)?",
    "year": r"[12]\d{3}",
    "month0": r"\d\d?",
    "split": r"train|validation|valid|val|dev|test",
}
# What Spark, Hive and the hub number their files with.
_SERIAL_NUMBERS = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|\d+-of-\d+|part-(r-|m-)?\d{5}|(?=[0-9a-f]*\d[a-f]+\d)[0-9a-f]{8,}"
)


OVERLAP = "overlap.json"
"""What a split writes beside each period's rows."""


class Named(NamedTuple):
    """A file, or a split of a dataset, with what its name says."""

    name: str
    period: Period | None
    split: str | None


def matching(pattern: str | None, names: Sequence[str], origin: object) -> list[Named]:
    """The names that fit a pattern. Without one: those that hold a period, or else a split, or else every table."""
    visible = [name for name in names if not re.search(r"(^|/)(\.|~\$|_)", name)]
    if pattern:
        found = _by_pattern(pattern, visible)
    else:
        every = [Named(name, _period_in(name), _split_in(name)) for name in visible]
        tables = [named for named in every if looks_like_a_table(Path(named.name))]
        found = [n for n in every if n.period] or [n for n in every if n.split] or tables
        if skipped := [n.name for n in tables if n not in found and Path(n.name).name != OVERLAP]:
            warn(f"Left out of {origin}, with no period or split in their names as the others have: {some(skipped)}.")
    if not found:
        wanted = f"fits the pattern {pattern!r}" if pattern else "is a table, or has a period or a split in its name"
        raise InputError(f"Nothing in {origin} {wanted}. It holds: {some(names, 8) or 'nothing'}.")
    return found


def _by_pattern(pattern: str, names: Sequence[str]) -> list[Named]:
    if "{period}" not in pattern and "{year}" not in pattern:
        raise InputError(f"The pattern {pattern!r} has neither {{period}} nor {{year}}.")
    shape = re.escape(pattern).replace(r"\*\*/", "(?:[^/]+/)*").replace(r"\*", "[^/]*")
    for field, spelling in _FIELDS.items():
        slot = re.escape(f"{{{field}}}")
        shape = shape.replace(slot, f"(?P<{field}>{spelling})", 1).replace(slot, f"(?P={field})")
    found = []
    for match in filter(None, (re.fullmatch(shape, name) for name in names)):
        fields = match.groupdict()
        spelled = fields.get("period") or fields["year"]
        month = f"-{int(fields['month0']) + 1}" if fields.get("month0") else ""
        found.append(Named(match.string, _parsed(spelled + month), _split_in(fields.get("split") or "")))
    return found


def _period_in(name: str) -> Period | None:
    """The one that a name starts with, or else its last."""
    matches = list(re.finditer(rf"(?<!\d)({_FIELDS['period']})(?!\d)", _SERIAL_NUMBERS.sub("x", name)))
    for match in matches[:1] if matches and matches[0].start() == 0 else matches[-1:]:
        for spelled in (match[0], match[0][:4]):  # In `2015_42.csv`, 42 is no month.
            with suppress(InputError):
                return _parsed(spelled)
    return None


def _parsed(spelled: str) -> Period:
    compact = re.fullmatch(r"(\d{4})(\d\d)(\d\d)?", spelled)
    return Period.parse("-".join(filter(None, compact.groups())) if compact else spelled.replace("_", "-"))


def _split_in(name: str) -> str | None:
    named = re.findall(rf"(?<![a-z])({_FIELDS['split']})(?![a-z])", name)
    return None if not named else named[-1] if named[-1] in SPLITS else "validation"
