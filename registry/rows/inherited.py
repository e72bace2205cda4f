"""Read a table as a series' earlier tables were read, so that its columns need naming only once."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from registry.errors import InputError
from registry.rows.reader import Reader
from registry.rows.sampling import ANY_TIME
from registry.rows.settings import Data, valid
from registry.rows.sources import Source
from registry.tables.memory import Table

READING = ("columns", "date_format", "encoding", "label_pattern")
"""The keys of `data` that say how a table is read."""


def inherited_source(table: Table, given: Data | Mapping[str, Any] | None, recorded: Mapping[str, Any]) -> Source:
    """A table with the settings that were `given`, and for the rest those that were `recorded`.

    A table in the standard form, such as one of our own splits, is still read as that.
    """
    plain = Source.of(table, given)
    own, past = plain.data.model_dump(exclude_unset=True), {key: recorded[key] for key in READING if key in recorded}
    renamed = {role: name for role, name in past.get("columns", {}).items() if name != role}
    fields = past | own | {"columns": renamed | own.get("columns", {})}
    inherited = plain._replace(data=valid(Data, fields))
    if inherited.data == plain.data:
        return plain
    # Any bytes are valid Latin-1, so the recorded encoding counts only where the usual one fails.
    return max((inherited.but(encoding=plain.data.encoding), inherited, plain), key=_fields_found)


def _fields_found(source: Source) -> tuple[int, bool]:
    with suppress(InputError):
        for batch in Reader(source).batches(ANY_TIME):
            return len(batch.rows.cells), bool(batch.dates)
    return 0, False
