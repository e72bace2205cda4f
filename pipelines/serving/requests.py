"""The body of a request, in the formats of MLflow's scoring server."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException

from pipelines.serving.questions import Question, Questions
from registry.data.settings import Data
from registry.data.tables.cells import Record
from registry.data.tables.read import read_table
from registry.errors import InputError, gist, some
from registry.tasks.judging import check_accuracy
from registry.values.period import Period

MAX_ROWS = 1000
_FILE_SUFFIXES = {"text/csv": ".csv", "application/vnd.apache.parquet": ".parquet"}
CONTENT_TYPES = ("application/json", *_FILE_SUFFIXES)
_FORMS = ("dataframe_records", "dataframe_split", "instances", "inputs")
_PARAMS = ("probabilities", "min_accuracy")


class ParsedRequest(NamedTuple):
    """One request: its rows, the date of each, and its options."""

    questions: list[Question]
    dates: list[Period]
    probabilities: bool
    min_accuracy: float | None


def read_request(
    body: bytes, content_type: str, data: Data, converses: bool, min_accuracy: float | None
) -> ParsedRequest:
    """Read a request's rows as `data` says. `min_accuracy` is the server's own, which a request may replace."""
    reader = Questions(data, "The request", "line" if content_type == "text/csv" else "row", converses)
    params: dict[str, Any] = {}
    if content_type in _FILE_SUFFIXES:
        records = _file_records(body, _FILE_SUFFIXES[content_type], reader)
    else:
        records, params = _json_records(body, reader)
    if len(records) > MAX_ROWS:
        raise HTTPException(413, f"The request has too many rows: the limit is {MAX_ROWS}. Send it in parts.")
    if not records:
        raise InputError(f"The request has no rows. Send some, as in {_example(reader)}.")
    questions = list(map(reader.read, records))
    dates = reader.dates.periods()
    probabilities = params.get("probabilities", True)
    if not isinstance(probabilities, bool):
        raise InputError(f"`probabilities` is {probabilities!r:.40}. Give true or false.")
    wanted = params.get("min_accuracy", min_accuracy)
    if wanted is not None:
        with suppress(TypeError, ValueError):
            wanted = float(wanted)
        wanted = check_accuracy(wanted)
    return ParsedRequest(questions, [dates[question.date] for question in questions], probabilities, wanted)


def _file_records(body: bytes, suffix: str, reader: Questions) -> list[Record]:
    with TemporaryDirectory() as folder:
        path = Path(folder) / f"request{suffix}"
        path.write_bytes(body)
        try:
            return list(islice(read_table(path, reader.text_columns), MAX_ROWS + 1))
        except InputError as error:
            cause = str(error).replace(str(path), "The request").partition(" Name the right ones")[0]
            raise InputError(cause) from None


def _json_records(body: bytes, reader: Questions) -> tuple[list[Record], dict[str, Any]]:
    """The rows and the `params`. Numbers stay as they were typed, so that 2015.10 is October."""
    try:
        fields = json.loads(body, parse_float=str, parse_int=str)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The request is not valid JSON: {gist(error)}") from None
    try:
        (form,) = (name for name in _FORMS if name in fields)
        params = {**(fields.get("params") or {})}
        rows = [_cells_of(row, reader) for row in _rows_in(fields[form], is_split=form == "dataframe_split")]
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InputError(f"The request's rows cannot be read. Send them as in {_example(reader)}.") from None
    _check_keys(fields, (form, "params"), "The request", reader)
    _check_keys(params, _PARAMS, "`params`", reader)
    return [Record(number, cells) for number, cells in enumerate(rows, 1)], params


def _rows_in(table: Any, is_split: bool) -> list[Any]:
    if is_split:
        if table.keys() - {"columns", "data", "index"}:
            raise KeyError
        names = table.get("columns")
        return [dict(zip(names, cells, strict=True)) for cells in table["data"]] if names else list(table["data"])
    if isinstance(table, dict) and all(isinstance(column, list) for column in table.values()):
        return [dict(zip(table, cells, strict=True)) for cells in zip(*table.values(), strict=True)]
    return table if isinstance(table, list) else [table]


def _cells_of(row: Any, reader: Questions) -> dict[str, Any]:
    """A row by its columns' names. One that is a list has the texts' columns in their order, and may end in a date."""
    if isinstance(row, str):
        return {reader.text_columns[0]: row}
    if not isinstance(row, list):
        return {**row}
    has_date = len(row) > len(reader.text_columns)
    return dict(zip([*reader.text_columns, *([reader.date_column] if has_date else [])], row, strict=True))


def _check_keys(fields: Mapping[str, Any], known: Collection[str], where: str, reader: Questions) -> None:
    if unknown := [key for key in fields if key not in known]:
        raise InputError(
            f"{where} has the key {some(map(repr, unknown)):.200}, and takes only {some(known)}. "
            f"A date goes in each row, as in {_example(reader)}."
        )


def _example(reader: Questions) -> str:
    row = dict.fromkeys(reader.text_columns, "...") | {reader.date_column: "2015-03-14"}
    return json.dumps({"dataframe_records": [row]}, ensure_ascii=False)
