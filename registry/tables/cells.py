"""A table's rows, and the text of its cells."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from registry.errors import InputError, some


class Record(NamedTuple):
    """One row as it was read: its line, its cells, and what is wrong with it."""

    line: int
    cells: dict[str, Any]
    fault: str | None = None


def column_key(name: object) -> str:
    """A column's name, regardless of case and spacing."""
    return "_".join(str(name).casefold().split())


def cell_text(value: object) -> str:
    """A cell as text. A spreadsheet's 1.0 is the 1 that was typed, and a missing value is empty."""
    if isinstance(value, str):
        return value.strip()
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def no_columns(origin: object, wanted: Sequence[str], found: Iterable[object]) -> InputError:
    """The error for a table that lacks some columns."""
    names = [str(name).strip()[:40] for name in found]
    missing = [name for name in wanted if column_key(name) not in map(column_key, names)]
    return InputError(
        f"{origin} has no column {some(map(repr, missing))}. Its columns are: {some(names, 20) or 'none'}. "
        "Name the right ones with --date, --text, --label and --summary, or in `data.columns` of params.yaml."
    )


@lru_cache(maxsize=4096)
def label_key(label: str) -> str:
    """A label, regardless of case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", label).lower().split())


def tidy(text: str) -> str:
    """A text with one kind of line end, and in one Unicode form."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.isascii():
        return text
    # Half an emoji, as left where JSON was cut by length, cannot be encoded.
    return unicodedata.normalize("NFC", re.sub("[\ud800-\udfff]", "\ufffd", text.replace("\xa0", " ")))


def label_words(labels: Sequence[str], mapped: Mapping[str, str]) -> dict[str, str]:
    """The word for each label that data may have: a model's own labels, and those that are mapped to them."""
    keys = set(map(label_key, labels))
    return {raw: word for raw, word in mapped.items() if label_key(word) in keys} | {label: label for label in labels}
