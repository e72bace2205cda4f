"""Split dated rows by period, then into train, validation and test.

A row's split and its place in the file follow from a hash of its text, so the order of the input does not matter
and later rows change no earlier file.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from json.decoder import scanstring  # type: ignore[attr-defined]
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
from tqdm import tqdm

from pipelines.data.overlap import WORDS, Overlap
from pipelines.data.periods import period_of, periods_by
from pipelines.data.spool import UNASSIGNED, Spool
from registry.errors import InputError, some, warn
from registry.files import write_json
from registry.rows.file_names import SPLITS
from registry.rows.reader import Reader
from registry.values.display import table
from registry.values.names import fold
from registry.values.period import Period
from registry.weights.tensor import Array

THIN = {"train": 50, "test": 10}
_TRAIN, _VALIDATION, _TEST = range(3)


@dataclass
class Summary:
    """What a split wrote: each period's rows and overlap, and the labels."""

    counts: dict[str, dict[str, int]]
    overlap: dict[str, float | None]
    labels: list[str]
    """Those that were written. Beyond `MAX_LABELS`, only some."""
    spellings: dict[str, str]
    """How the data writes each label: its commonest spelling in the first period that has it."""
    given_splits: bool
    """Whether the files' names assigned any row to a split."""

    def __str__(self) -> str:
        shares = {period: None if share is None else f"{share:.1%}" for period, share in self.overlap.items()}
        rows = [(period, *counts.values(), shares[period]) for period, counts in self.counts.items()]
        return table(("period", *SPLITS, f"test texts with a {WORDS}-gram from train"), rows)


def split(reader: Reader, periods: Sequence[Period] | str, out: Path, thin: bool = True, least: int = 0) -> Summary:
    """Write each period's splits into `out`.

    `periods` is a list, or a length such as `year`. With `thin`, periods with few rows are named. With `least`, those
    with fewer training rows, or with no test row, are left out.
    """
    with TemporaryFile(dir=out) as file:
        lengths = [period_of(periods, date(2000, 1, 1))] if isinstance(periods, str) else periods
        spool = Spool(reader, file, finest=min(period.length for period in lengths))
        rows, dates = spool.rows, spool.dates
        starts, ends = (np.array([getattr(d, side).toordinal() for d in dates], np.int32) for side in ("start", "end"))
        order = _in_order(rows, starts, keep_repeats=reader.data.repeats == "keep")
        reader.dropped.add("a text that came earlier", count=len(rows) - len(order))
        days = starts[rows["date"][order]]
        wanted = periods_by(periods, dates) if isinstance(periods, str) else periods
        summary, written = Summary({}, {}, [], {}, bool((rows["split"] != UNASSIGNED).any())), set()
        placed, strays = np.zeros(len(order), bool), []
        for period in tqdm(wanted, "Splitting", leave=False, delay=1):
            span = slice(*np.searchsorted(days, [period.start.toordinal(), period.end.toordinal()]))
            inside = ends[rows["date"][order[span]]] <= period.end.toordinal()
            placed[span] |= inside
            if inside.any():
                chosen = _choose(rows[order[span][inside]], reader)
                if least and (len(chosen[_TRAIN]) < least or not len(chosen[_TEST])):
                    strays.append(f"{period} ({sum(map(len, chosen))})")
                    continue
                written.update(np.unique(np.concatenate([part["label"] for part in chosen])).tolist())
                summary.counts[period.name] = dict(zip(SPLITS, map(len, chosen), strict=True))
                summary.overlap[period.name] = _write(chosen, spool, out / period.name)
    for code, count in zip(*np.unique(rows["date"][order[~placed]], return_counts=True), strict=True):
        if any(dates[code].start < period.end and period.start < dates[code].end for period in wanted):
            reader.dropped.add("a date that spans more than one period", dates[code].name, int(count))
    reader.dropped.report()
    if strays and not summary.counts:
        raise InputError(
            f"No period of {reader.data.origin} has {least} rows to train on and some to test on. "
            "Choose longer periods with --by, or add data."
        )
    if strays:
        warn(f"Left out, with under {least} training rows or no test row: {some(strays, 12)}.")
    if not summary.counts:
        first, last = date.fromordinal(int(starts.min())), date.fromordinal(int(ends.max()) - 1)
        raise InputError(f"No row lies within {some(wanted)}. The data runs from {first} to {last}, as in {dates[0]}.")
    if thin:
        _name_thin_periods(() if least else wanted, summary, reader)
    summary.labels = sorted(
        {name for code in written for name in reader.cleaner.labels_in(spool.answers.get(code, ""))}
    )
    summary.spellings = _spellings(spool.spelled, dates, [p for p in wanted if p.name in summary.counts])
    spellings = Counter(map(fold, summary.labels))
    if alike := [repr(label) for label in summary.labels if spellings[fold(label)] > 1]:
        warn(f"The labels {some(alike)} differ only in punctuation, and count as different ones.")
    return summary


def _spellings(
    spelled: Counter[tuple[str, str, int]], dates: Sequence[Period], periods: Sequence[Period]
) -> dict[str, str]:
    """Later periods have no say, so that appending one renames no label."""
    starts, votes = [period.start for period in periods], Counter[tuple[int, str, str]]()
    for (label, spelling, code), count in spelled.items():
        if (number := bisect_right(starts, dates[code].start)) and periods[number - 1].contains(dates[code]):
            votes[number, label, " ".join(spelling.split())] += count
    ranked = sorted(votes, key=lambda vote: (vote[0], -votes[vote], vote[2]), reverse=True)
    return {label: spelling for _, label, spelling in ranked}


def _in_order(rows: Array, starts: Array, keep_repeats: bool) -> Array:
    """The positions of the earliest row of each text, or of all, in order of date. Copies get the earliest's split."""
    order = np.argsort(rows["text"])
    texts = rows["text"][order]
    first = np.concatenate([[True], texts[1:] != texts[:-1]])
    repeated = ~(first & np.append(first[1:], True))
    copies = rows[order[repeated]]
    by_age = np.lexsort((copies["rest"], copies["split"], starts[copies["date"]], copies["text"]))
    order[repeated] = order[repeated][by_age]
    if keep_repeats:
        rows["split"][order] = rows["split"][order[first]][np.cumsum(first) - 1]
    kept: Array = order if keep_repeats else order[first]
    return kept[np.argsort(starts[rows["date"][kept]], kind="stable")]


def _choose(rows: Array, reader: Reader) -> list[Array]:
    """A period's three splits: 80, 10 and 10 in a hundred, unless the source has its own."""
    tenth, splits = rows["text"] % 10, rows["split"].copy()
    carved = [wanted for wanted in (_VALIDATION, _TEST) if not (splits == wanted).any()]
    for wanted in (_VALIDATION, _TEST):
        donors = (_TRAIN, UNASSIGNED) if wanted in carved else (UNASSIGNED,)
        splits[np.isin(splits, donors) & (tenth == wanted)] = wanted
    splits[splits == UNASSIGNED] = _TRAIN
    chosen = []
    for number, name in enumerate(SPLITS):
        part = rows[splits == number]
        part = part[np.argsort(part["text"], kind="stable")]
        if reader.data.balance:
            part = part[np.argsort(_rank_within(part["label"]), kind="stable")]
        chosen.append(part[: getattr(reader.data.max_rows, name)])
    return chosen


def _rank_within(groups: Array) -> Array:
    order = np.argsort(groups, kind="stable")
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


def _write(chosen: Sequence[Array], spool: Spool, folder: Path) -> float | None:
    folder.mkdir(parents=True)
    overlap = Overlap(text for lines in spool.lines(chosen[_TEST]) for text in _texts(lines))
    for name, part in zip(SPLITS, chosen, strict=True):
        with (folder / f"{name}.jsonl").open("wb") as file:
            for lines in spool.lines(part):
                file.write(b"".join(lines))
                if name == "train":
                    overlap.see(_texts(lines))
    write_json(folder / "overlap.json", overlap.to_dict())
    return overlap.share


def _texts(lines: Sequence[bytes]) -> list[str]:
    """Only the text of each line is parsed. It follows the date, which holds no such words."""
    return [scanstring(text := line.decode(), text.index('"text": "') + 9)[0] for line in lines]


def _name_thin_periods(wanted: Sequence[Period], summary: Summary, reader: Reader) -> None:
    if empty := [period for period in wanted if period.name not in summary.counts]:
        warn(f"No rows for {some(empty, 12)}.")
    least = {name: min(rows, getattr(reader.data.max_rows, name) or rows) for name, rows in THIN.items()}
    if thin := [period for period, counts in summary.counts.items() if any(counts[n] < least[n] for n in least)]:
        warn(f"Thin periods, with under {least['train']} training or {least['test']} test rows: {some(thin, 12)}.")
