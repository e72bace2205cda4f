"""The body of a request, in the formats of MLflow's scoring server."""

import json
from contextlib import suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException

from pipelines.serving.questions import Question, Questions
from registry.errors import InputError, gist
from registry.judging import check_accuracy
from registry.rows.settings import Data
from registry.tables.cells import Record
from registry.tables.conversations import wanted_columns
from registry.tables.read import read_table
from registry.values.period import Period

MAX_ROWS = 1000
_SHAPE = '{"dataframe_records": [{"text": "...", "date": "2015-03-14"}]}'
_FORMS = ("dataframe_records", "dataframe_split", "instances", "inputs")


class Asked(NamedTuple):
    """One request: its rows, the date of each, and its options."""

    questions: list[Question]
    dates: list[Period]
    probabilities: bool
    min_accuracy: float | None


def read_request(body: bytes, form: str, min_accuracy: float | None, converses: bool) -> Asked:
    """`min_accuracy` is the server's own, which a request may replace."""
    records, options = (_csv_records(body, converses), {}) if form == "text/csv" else _json_records(body)
    if len(records) > MAX_ROWS:
        raise HTTPException(413, f"The request has too many rows: the limit is {MAX_ROWS}. Send it in parts.")
    if not records:
        raise InputError(f"The request has no rows. Send some, as in {_SHAPE}.")
    reader = Questions(Data(), "The request", "line" if form == "text/csv" else "row", converses)
    questions, dates = list(map(reader.read, records)), reader.dates.periods()
    if (wanted := options.get("min_accuracy", min_accuracy)) is not None:
        with suppress(TypeError, ValueError):
            wanted = float(wanted)
        wanted = check_accuracy(wanted)
    return Asked(questions, [dates[q.date] for q in questions], options.get("probabilities") is not False, wanted)


def _csv_records(body: bytes, converses: bool) -> list[Record]:
    with TemporaryDirectory() as folder:
        (path := Path(folder) / "request.csv").write_bytes(body)
        try:
            return list(islice(read_table(path, wanted_columns("text") if converses else ["text"]), MAX_ROWS + 1))
        except InputError as error:
            raise InputError(str(error).replace(str(path), "The request")) from None


def _json_records(body: bytes) -> tuple[list[Record], dict[str, Any]]:
    """The rows and the `params`. Numbers stay as they were typed, so that 2015.10 is October."""
    try:
        fields = json.loads(body, parse_float=str, parse_int=str)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The request is not valid JSON: {gist(error)}") from None
    try:
        (form,) = (name for name in _FORMS if name in fields)
        rows = fields[form]
        if form == "dataframe_split":
            rows = [dict(zip(rows["columns"], cells, strict=True)) for cells in rows["data"]]
        elif isinstance(rows, dict) and all(isinstance(column, list) for column in rows.values()):
            rows = [dict(zip(rows, cells, strict=True)) for cells in zip(*rows.values(), strict=True)]
        listed = [
            {"text": row} if isinstance(row, str) else {**row} for row in (rows if isinstance(rows, list) else [rows])
        ]
        return [Record(number, cells) for number, cells in enumerate(listed, 1)], {**(fields.get("params") or {})}
    except (ValueError, TypeError, KeyError):
        raise InputError(f"Each row needs a `text`, and may have a `date`, as in {_SHAPE}.") from None
