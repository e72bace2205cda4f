"""Predict a file, in constant memory. It is read twice: first for all that could go wrong, then for the answers."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from tqdm import tqdm

from pipelines.serving.predicting import Prediction, Predictor
from pipelines.serving.questions import Questions
from registry.errors import InputError, some, warn
from registry.files import check_ours
from registry.rows.settings import Data
from registry.tables.cells import Record, column_key
from registry.tables.read import read_table
from registry.tables.write import TableWriter
from registry.values.documents import MIB

_ADDED = ("prediction", "method")
_BATCH_ROWS, _BATCH_CHARACTERS = 8192, 16 * MIB


def predict_file(
    predictor: Predictor,
    file: Path,
    out: Path,
    data: Data,
    probabilities: bool = False,
    min_accuracy: float | None = None,
) -> tuple[Counter[str], int]:
    """Write the rows with their predictions. Returns how many fell to each method, and how many were answered."""
    writer, questions, rows = TableWriter(out), Questions(data, str(file), "line", predictor.converses), 0
    if out.exists() and file.exists() and out.samefile(file):
        raise InputError(f"{out} is the input. Name another file with --out.")
    check_ours(out, "predictions", _holds_predictions)
    for batch in _batches(file, data, questions.texts):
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
    if taken := [name for name in writer.columns if column_key(name) in set(map(column_key, added))]:
        raise InputError(f"{file} already has a column {taken[0]!r}, which would be lost. Rename it.")
    writer.expect([added])
    methods, lines, answered = Counter[str](), dict[str, list[int]](), 0
    with writer.open() as write, tqdm(desc="Predicting", total=rows, unit=" rows", delay=1, disable=None) as bar:
        for batch in _batches(file, data, questions.texts):
            asked = list(map(questions.read, batch))
            plans = [plan_for[dates[question.date]] for question in asked]
            answers, written = (
                predictor.answer([question.text for question in asked], plans, probabilities or bool(min_accuracy)),
                [],
            )
            for record, question, plan, answer in zip(batch, asked, plans, answers, strict=True):
                shares = {f"probability_{label}": (answer.probabilities or {}).get(label, 0.0) for label in labels}
                answered += (sure := predictor.is_sure(answer, plan, min_accuracy))
                written.append(
                    record.cells | {"prediction": answer.answer if sure else None, "method": plan.method} | shares
                )
                methods[plan.method] += 1
                for message in (*question.warnings, *plan.warnings):
                    if len(lines.setdefault(message, [])) <= 5:
                        lines[message].append(record.line)
            write(written)
            bar.update(len(batch))
    # What is wrong with the rows comes first, then what each date's plan says.
    by_plans = {message for plan in plan_for.values() for message in plan.warnings}
    for message in sorted(lines, key=by_plans.__contains__)[:5]:
        warn(f"{message} Lines: {some(lines[message][:5])}{' and more' * (len(lines[message]) > 5)}.")
    return methods, answered


def _batches(file: Path, data: Data, texts: list[str]) -> Iterator[list[Record]]:
    named = [data.columns.date] if "date" in data.columns.model_fields_set else []
    batch, size = [], 0
    for record in read_table(file, [*named, *texts], data.encoding):
        batch.append(record)
        size += sum(len(cell) for cell in record.cells.values() if isinstance(cell, str))
        if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _holds_predictions(path: Path) -> bool:
    return any(set(_ADDED) <= record.cells.keys() for record in islice(read_table(path, _ADDED), 1))
