"""Predict a file, in constant memory. It is read twice: first for all that could go wrong, then for the answers."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from tqdm import tqdm

from pipelines.serving.predicting import Prediction, Predictor
from pipelines.serving.questions import Questions
from registry.data.settings import Data
from registry.data.tables.cells import Record, column_key
from registry.data.tables.read import read_table
from registry.data.tables.write import TableWriter
from registry.errors import InputError, some, warn
from registry.store.files import check_ours
from registry.values.documents import MIB

_ADDED = ("prediction", "method")
_BATCH_ROWS = 8192
_BATCH_CHARACTERS = 16 * MIB
_MOST_SHOWN = 5


class _Warnings:
    """What was warned of in a file, and on which lines. Warnings that differ only in their dates count as one."""

    def __init__(self) -> None:
        self._first: dict[str, str] = {}
        self._lines = defaultdict[str, list[int]](list)
        self._counts = Counter[str]()

    def add(self, messages: Iterable[str], line: int) -> None:
        for message in messages:
            key = re.sub(r", is .* from .*", "", message)
            self._first.setdefault(key, message)
            self._counts[key] += 1
            if self._counts[key] <= _MOST_SHOWN:
                self._lines[key].append(line)

    def report(self) -> None:
        for key, message in islice(self._first.items(), _MOST_SHOWN):
            others = self._counts[key] - len(self._lines[key])
            warn(f"{message} Lines: {some(self._lines[key])}{f' and {others} more' if others else ''}.")


def predict_file(
    predictor: Predictor,
    file: Path,
    out: Path,
    data: Data,
    probabilities: bool = False,
    min_accuracy: float | None = None,
) -> tuple[Counter[str], int]:
    """Write the rows with their predictions. Returns how many fell to each method, and how many were answered."""
    writer = TableWriter(out)
    questions = Questions(data, str(file), "line", predictor.kind.converses)
    if out.exists() and file.exists() and out.samefile(file):
        raise InputError(f"{out} is the input. Name another file with --out.")
    check_ours(out, "predictions", _holds_predictions)
    rows = 0
    for batch in _batches(file, data, questions):
        rows += len(list(map(questions.read, batch)))
        writer.expect([record.cells for record in batch])
    if not rows:
        raise InputError(f"{file} has no rows.")
    dates = questions.dates.periods()
    plan_for = predictor.plans(dates)
    predictor.is_sure(Prediction(""), plan_for[dates[0]], min_accuracy)  # It refuses a model that cannot abstain.
    labels = predictor.labels(plan_for.values()) if probabilities else []
    if probabilities and not labels:
        raise InputError("Only a classifier has probabilities. Leave out --probabilities.")
    added = dict.fromkeys(_ADDED, "") | {f"probability_{label}": 0.0 for label in labels}
    added |= {"reasoning_content": "", "tool_calls": ""} if predictor.has_extras(plan_for[dates[0]]) else {}
    added_keys = set(map(column_key, added))
    if taken := [name for name in writer.columns if column_key(name) in added_keys]:
        raise InputError(f"{file} already has a column {taken[0]!r}, which would be lost. Rename it.")
    writer.expect([added])

    methods = Counter[str]()
    answered = 0
    about_rows = _Warnings()
    about_plans = _Warnings()
    with writer.open() as write, tqdm(desc="Predicting", total=rows, unit=" rows", delay=1, disable=None) as bar:
        for batch in _batches(file, data, questions):
            asked = list(map(questions.read, batch))
            plans = [plan_for[dates[question.date]] for question in asked]
            answers = predictor.answer(
                [question.text for question in asked], plans, probabilities or bool(min_accuracy)
            )
            written = []
            for record, question, plan, answer in zip(batch, asked, plans, answers, strict=True):
                is_sure = predictor.is_sure(answer, plan, min_accuracy)
                cells = {"prediction": answer.answer if is_sure else None, "method": plan.method}
                shares = {f"probability_{label}": (answer.probabilities or {}).get(label, 0.0) for label in labels}
                written.append(record.cells | cells | shares | answer.extras())
                answered += is_sure
                methods[plan.method] += 1
                about_rows.add([*question.warnings, *predictor.warnings_about(question.text, plan)], record.line)
                about_plans.add(plan.warnings, record.line)
            write(written)
            bar.update(len(batch))
    about_rows.report()
    about_plans.report()
    return methods, answered


def _batches(file: Path, data: Data, questions: Questions) -> Iterator[list[Record]]:
    named = [questions.date_column] if "date" in data.columns.model_fields_set else []
    batch = []
    size = 0
    for record in read_table(file, [*named, *questions.text_columns], data.encoding):
        batch.append(record)
        size += sum(len(cell) for cell in record.cells.values() if isinstance(cell, str))
        if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _holds_predictions(path: Path) -> bool:
    return any(set(_ADDED) <= record.cells.keys() for record in islice(read_table(path, _ADDED), 1))
