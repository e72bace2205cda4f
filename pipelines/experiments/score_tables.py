"""Read anyone's table of scores as a matrix."""

import math
import re
from pathlib import Path

from pipelines.scoring.matrix import COLUMNS, KEYS, Cell, Matrix
from registry.data.tables.cells import Record, cell_text, column_key
from registry.data.tables.read import read_table
from registry.errors import InputError, some
from registry.values.period import Period

MAX_PERIODS = 2000
_LOWER = re.compile(r"perplexity|ppl|loss|error|nll|(^|_)(wer|mse|mae|rmse|bpc|bpb)($|_)")
_HIGHER = re.compile(r"f1|rouge|acc|bleu|auc|precision|recall|^score$")


def read_matrix(path: Path, metric: str | None = None, higher_is_better: bool | None = None) -> Matrix:
    """The matrix in a table with a row for each pair of periods."""
    records = list(read_table(path, [*KEYS, *filter(None, [metric])]))
    if not records:
        raise InputError(f"{path} has no rows.")
    metric = column_key(metric or _only_metric(records, path))
    if higher_is_better is None and bool(_LOWER.search(metric)) == bool(_HIGHER.search(metric)):
        raise InputError(f"Is a higher {metric!r} better? Give --higher-is-better or --lower-is-better.")
    cells: dict[tuple[Period, ...], Cell] = {}
    for record in records:
        row = {column_key(name): value for name, value in record.cells.items()}
        try:
            if record.fault:
                raise InputError(f"It has {record.fault}.")
            pair = tuple(Period.parse(cell_text(row.get(name))) for name in KEYS)
            values = Cell(*(parse_number(row.get(name)) for name in (metric, *COLUMNS)))
        except InputError as error:
            raise InputError(f"Line {record.line} of {path}: {error}") from None
        if not math.isnan(values[0]) and cells.setdefault(pair, values)[0] != values[0]:
            raise InputError(f"Line {record.line} of {path} has a second score for {pair[0]} on {pair[1]}. Keep one.")
    if not cells or max(len({pair[side] for pair in cells}) for side in (0, 1)) > MAX_PERIODS:
        raise InputError(f"{path} needs scores in {metric!r}, for at most {MAX_PERIODS} periods.")
    higher = not _LOWER.search(metric) if higher_is_better is None else higher_is_better
    return Matrix.of(metric, higher, cells)


def _only_metric(records: list[Record], path: Path) -> str:
    filled = {column_key(name) for record in records for name, value in record.cells.items() if cell_text(value)}
    others = sorted(name for name in filled - {*KEYS, *COLUMNS} if not re.fullmatch(r"column_\d+", name))
    known = [name for name in others if _LOWER.search(name) or _HIGHER.search(name)]
    if len(known or others) != 1:
        raise InputError(f"{path} needs one metric column, and has: {some(others) or 'none'}. Name it with --metric.")
    return (known or others)[0]


def parse_number(value: object) -> float:
    """A cell as a number. An empty one is NaN."""
    text = cell_text(value).replace("−", "-")
    if text.lower() in ("", "-", "na", "n/a", "#n/a", "nan", "null", "none"):
        return math.nan
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        raise InputError(f"The comma in {text!r} may mark decimals or thousands. Write decimals with a point.")
    if not re.fullmatch(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d\d?)?", text, re.IGNORECASE):
        raise InputError(f"{text!r:.40} is not a finite number. Write a plain one, or leave the cell empty.")
    return float(text.replace(",", "."))
