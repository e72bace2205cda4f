"""Answer each text with the model for its date, from one loaded model."""

import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from pipelines.data.dates import DateColumn
from pipelines.data.settings import Data
from pipelines.scoring.model import LiveModel
from registry.errors import InputError, some, warn
from registry.interface import Registry
from registry.planning.query import Query
from registry.tables.cells import Record, cell_text, column_key, no_columns, tidy
from registry.tables.read import read_table
from registry.tables.write import output_format, write_table
from registry.tasks.loading import predict
from registry.values.period import Period
from registry.values.plan import Term

_ADDED = ("prediction", "method")
_EMPTY = "The prediction for an empty text means nothing."


class Predictor:
    """The catalog is read for each batch, so a promotion counts from the next one."""

    def __init__(self, registry: Registry, query: Query) -> None:
        self.registry, self.query = registry, query
        self._live, self._lock = LiveModel(), threading.Lock()

    def warm_up(self) -> None:
        """Load the model, and fail now if the task cannot predict."""
        versions = self.registry.list(task=self.query.task, domain=self.query.domain, variant=self.query.variant)
        self.answer(["a"], [versions[-1].span if versions else Period.parse(2000)])

    def answer(self, texts: Sequence[str], dates: Sequence[Period], progress: bool = False) -> list[dict[str, Any]]:
        answers: list[dict[str, Any]] = [{} for _ in texts]
        # There is one set of weights, so it is held from the switch until the last prediction.
        with self._lock:
            distinct = sorted(set(dates))
            plans = dict(
                zip(
                    distinct,
                    self.registry._plans([replace(self.query, period=d) for d in distinct]),
                    strict=True,
                )
            )
            groups: dict[tuple[Term, ...], list[int]] = defaultdict(list)
            for number, date in enumerate(dates):
                groups[plans[date].terms].append(number)
            for numbers in tqdm(groups.values(), "Predicting", disable=not progress, delay=1):
                found = self.registry.build(plans[dates[numbers[0]]])
                predictions = predict(self._live.become(found), found.task, [texts[number] for number in numbers])
                for number, prediction in zip(numbers, predictions, strict=True):
                    plan = plans[dates[number]]
                    answers[number] = {
                        "prediction": prediction,
                        "period": plan.period,
                        "method": plan.method,
                        "vectors": [term.model_dump(mode="json") for term in plan.terms],
                        "warnings": [*plan.warnings, *([] if texts[number] else [_EMPTY])],
                    }
        return answers


def dated_texts(records: Sequence[Record], data: Data, origin: str, unit: str) -> tuple[list[str], list[Period]]:
    """No row may be dropped, so any that cannot be read is an error."""
    wanted = (data.columns.text, data.columns.date)
    present = {column_key(name): name for record in records for name in record.cells}
    if not records:
        raise InputError(f"{origin} has no rows.")
    if not present.keys() >= set(map(column_key, wanted)):
        raise no_columns(origin, wanted, present.values())
    dates, texts, codes = DateColumn(data.date_format), [], []
    for record in records:
        cells = {column_key(name): value for name, value in record.cells.items()}
        text, date = (cells.get(column_key(name)) for name in wanted)
        where = f"{origin}, {unit} {record.line},"
        if record.fault or isinstance(text, list | dict):
            raise InputError(f"{where} has {record.fault or 'a text that is not plain text'}.")
        if (code := dates.code(date)) is None:
            raise InputError(
                f"{where} has the date {date!r:.60}, which cannot be read. Write it as 2015-03-14, 2015-03 or 2015."
            )
        texts.append(tidy(cell_text(text)))
        codes.append(code)
    periods = dates.periods()
    return texts, [periods[code] for code in codes]


def predict_file(predictor: Predictor, file: Path, out: Path, data: Data) -> Counter[str]:
    """Returns how many rows each method answered."""
    output_format(out)
    if out.exists() and file.exists() and out.samefile(file):
        raise InputError(f"{out} is the input. Name another file with --out.")
    records = list(read_table(file, [data.columns.date, data.columns.text], data.encoding))
    if taken := {name for record in records for name in record.cells if column_key(name) in _ADDED}:
        raise InputError(f"{file} already has a column {min(taken)!r}, which would be lost. Rename it.")
    answers = predictor.answer(*dated_texts(records, data, str(file), "line"), progress=True)
    lines = defaultdict(list)
    for record, answer in zip(records, answers, strict=True):
        for message in answer["warnings"]:
            lines[message].append(record.line)
    for message in sorted(lines, key=lambda message: message != _EMPTY)[:3]:
        warn(f"{message} Lines: {some(lines[message])}.")
    write_table(
        out,
        [record.cells | {name: a[name] for name in _ADDED} for record, a in zip(records, answers, strict=True)],
    )
    return Counter(answer["method"] for answer in answers)
