"""The texts and ids that a table names, whatever else its rows have or lack."""

from pathlib import Path

import pandas
from pandas import DataFrame

from registry.data.reader import Reader
from registry.data.sampling import text_hash
from registry.data.sources import Source, parts
from registry.data.tables.fields import Cleaner, id_in
from registry.errors import some, warn


def identities(source: Source, cleaner_class: type[Cleaner]) -> tuple[DataFrame, list[str]]:
    """Each line's `text_hash`, `id` and `place`, and the places of the lines that cannot be read at all.

    The table needs only one of the two columns. A line without a text has the hash 0.
    """
    columns = source.data.columns.model_dump(include={"text", "id"}, exclude_none=True)
    cleaner = cleaner_class(columns, needs=[], may_have=["text"])
    found = []
    unreadable = []
    for part in parts(source, [] if "id" in columns else cleaner.names(["text"]), dated=False):
        for batch in part.batches:
            unreadable += [f"line {line} of {Path(part.name).name}" for line in batch.faults]
            for rows in cleaner.batches([batch], part.name):
                blank = [""] * len(rows.lines)
                for line, text, cell in zip(
                    rows.lines, rows.fields.get("text", blank), rows.cells.get("id", blank), strict=True
                ):
                    found.append(
                        (text_hash(text) if text else 0, id_in(cell), f"line {line} of {Path(part.name).name}")
                    )
    frame = pandas.DataFrame(found, columns=["text_hash", "id", "place"], dtype=object)
    return frame.astype({"text_hash": "uint64", "id": "str"}), unreadable


def unread_rows(reader: Reader, read: DataFrame, kept: DataFrame) -> DataFrame | None:
    """The rows that a table may well have, although they were not read from it. Such a row is not deleted."""
    if kept.empty or reader.cleaner.seen <= len(read):
        return None
    named, unreadable = identities(reader.source, type(reader.cleaner))
    if unreadable:
        warn(f"No row is deleted, since {some(unreadable, 3)} cannot be read and may be any of them.")
        return kept
    return named[~named["text_hash"].isin(read["text_hash"]) & ~named["id"].isin({*read["id"]} - {""})]
