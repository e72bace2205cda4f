"""What the names of a folder's files give: a period, a split, and the columns of a partition."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from registry.data.tables.read import looks_like_a_table
from registry.errors import InputError, some, warn
from registry.values.period import Period

SPLITS = ("train", "validation", "test")
_FIELDS = {
    "period": r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:[0-3]\d)?"
    r"|[12]\d{3}(?:[-_](?:[12]\d{3}|[Qq]\d|[Ww]\d\d?|\d\d?(?:[-_]\d\d?)?)|[Qq]\d)?",
    "year": r"[12]\d{3}",
    "month0": r"\d\d?",
    "split": r"train|validation|valid|val|dev|test",
}
# What Spark, Hive, the hub and paged exports number their files with.
_SERIAL_NUMBERS = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|\d+-of-\d+|(?=[0-9a-f]*\d[a-f]+\d)[0-9a-f]{8,}"
    r"|(?<![a-z])(part|offset|page|chunk|shard|limit|skip)[-_]?([rm]-)?\d+(?![-_]?\d\d?\b)|(?<=\D)1[0-4]\d\d(?!\d)"
)
_DATE_KEY = re.compile(r"(.*_)?(year|quarter|month|week|day|date|dt|ds|period|time|timestamp)", re.IGNORECASE)
_SIDECARS = (".dvc", ".crc", ".md5", ".sha256", ".lock", ".md", ".log", ".bak", ".tmp", ".py", ".yaml", ".yml")
_TABLE_FORMATS = {
    "Delta Lake": "_delta_log",
    "Iceberg": "metadata/*.metadata.json*",
    "Hudi": ".hoodie",
    "Paimon": "snapshot/snapshot-*",
    "Lance": "_versions/*.manifest",
}
"""The formats that keep the files of deleted rows, and what marks each."""
OVERLAP = "overlap.json"
"""What a split writes beside each period's rows."""


class Named(NamedTuple):
    """A file, or a split of a dataset, with what its name says."""

    name: str
    period: Period | None
    split: str | None


def matching(pattern: str | None, names: Sequence[str], origin: object) -> list[Named]:
    """The names that fit a pattern. Without one: those that hold a period, or else a split, or else every table."""
    visible = [name for name in names if not re.search(r"(^|/)(\.|~\$|_(?![^/]*=))", name)]
    pointed = (Path(name).with_suffix("").as_posix() for name in visible if name.endswith(".dvc") and not pattern)
    if absent := [name for name in pointed if not Path(str(origin), name).exists()]:
        raise InputError(f"{origin} has only DVC's pointer to {some(absent)}. Run `dvc pull`.")
    if pattern:
        found = _by_pattern(pattern, visible)
    else:
        every = _named([name for name in visible if not name.lower().endswith(_SIDECARS)])
        tables = [named for named in every if looks_like_a_table(Path(str(origin), named.name))]
        found = [n for n in every if n.period] or [n for n in every if n.split] or tables
        if skipped := [n.name for n in tables if n not in found and Path(n.name).name != OVERLAP]:
            warn(f"Left out of {origin}, with no period or split in their names as the others have: {some(skipped)}.")
    if not found:
        wanted = f"fits the pattern {pattern!r}" if pattern else "is a table, or has a period or a split in its name"
        raise InputError(f"Nothing in {origin} {wanted}. It holds: {some(names, 8) or 'nothing'}.")
    return found


def partition_of(name: str) -> dict[str, str | None]:
    """The columns that the folders of a path give, as in `year=2020/month=3/`."""
    pairs = (unquote(folder).partition("=") for folder in name.split("/")[:-1] if "=" in folder[1:])
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, _, value in pairs}


def check_plain_files(folder: Path, names: Sequence[str]) -> None:
    """Refuse files that lie in a table of a format whose log says which of them count."""
    above = [folder := folder.resolve()]
    while "=" in above[-1].name or above[-1].name == "data":
        above.append(above[-1].parent)
    for place in dict.fromkeys([*above, *(folder / parent for name in names for parent in Path(name).parents)]):
        for name, mark in _TABLE_FORMATS.items():
            if any(place.glob(mark)):
                raise InputError(
                    f"{place} is a {name} table, whose files also hold deleted and replaced rows. Export it as plain "
                    "Parquet, or read it with that format's own library and pass the frame to Python's functions."
                )


def _named(names: Sequence[str]) -> list[Named]:
    """Among files that differ only in a number, none is a year if one is too small for that: 800, 1200, 1600."""
    periods = {name: _period_of(name) for name in names}
    counted = {re.sub(r"\d+", "0", name) for name, period in periods.items() if not (period or "=" in name)}
    periods |= {name: None for name in names if re.sub(r"\d+", "0", name) in counted}
    return [Named(name, period, _split_in(name)) for name, period in periods.items()]


def _period_of(name: str) -> Period | None:
    """A partition counts for more than the name of its file, which may be the time of the export."""
    own = _period_in(re.sub(r"[^/]+=[^/]*/", "", name))
    if not (dates := {key.lower(): value for key, value in partition_of(name).items() if _DATE_KEY.fullmatch(key)}):
        return own
    folder = _period_of_partition(dates)
    return own if folder and own and folder.contains(own) and own.length >= 1 else folder


def _period_of_partition(dates: Mapping[str, str | None]) -> Period | None:
    parts = [dates.get(unit) or "" for unit in ("year", "month", "day")]
    parts[1] = parts[1] or (dates.get("quarter") and f"Q{str(dates['quarter'])[-1]}") or ""
    spellings = ["-".join(parts[:count]) for count in (3, 2) if all(parts[:count])]
    found = (_period_in(spelled or "") for spelled in (*spellings, *reversed(list(dates.values()))))
    return next(filter(None, found), None)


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
