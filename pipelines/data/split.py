"""Write a table as splits: for each period, its rows to train, validate and test on."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from json.decoder import scanstring  # type: ignore[attr-defined]
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
from tqdm import tqdm

from pipelines.data.overlap import WORDS, Overlap
from pipelines.data.partition import TEST, TRAIN, Partition
from pipelines.data.spool import UNASSIGNED, Spool
from registry.errors import InputError, some, warn
from registry.files import write_json
from registry.rows.file_names import OVERLAP, SPLITS
from registry.rows.reader import Reader
from registry.values.display import table
from registry.values.names import fold
from registry.values.period import Period
from registry.weights.tensor import Array

THIN = {"train": 50, "test": 10}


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


def split(
    reader: Reader, periods: Sequence[Period] | str, out: Path, thin: bool = True, least: int = 0, first_year: int = 0
) -> Summary:
    """Write each period's splits into `out`.

    `periods` is a list, or a length such as `year`. With `thin`, periods with few rows are named. With `least`, those
    with fewer training rows, or with no test row, are left out.
    """
    with TemporaryFile(dir=out) as file:
        partition, strays = Partition(reader, periods, file, first_year), list[str]()

        def large_enough() -> Iterator[tuple[Period, list[Array]]]:
            for period in tqdm(partition.places, "Splitting", leave=False, delay=1):
                chosen = partition.splits(partition.rows(period))
                if least and (len(chosen[TRAIN]) < least or not len(chosen[TEST])):
                    strays.append(f"{period} ({sum(map(len, chosen))})")
                else:
                    yield period, chosen

        summary, dates = write_splits(partition, large_enough(), out), partition.spool.dates
    if strays and not summary.counts:
        raise InputError(
            f"No period has {least} rows to train on and some to test on, in {some(strays, 3)}. Add data, "
            f"or choose longer "
            "periods. A row's split follows from its text, so the rows of one of our own splits all fall in that again."
        )
    if strays:
        warn(f"Left out, with under {least} training rows or no test row: {some(strays, 12)}.")
    if not summary.counts:
        first, last = min(d.start for d in dates), max(d.end for d in dates) - timedelta(1)
        raise InputError(
            f"No row lies within {some(partition.wanted)}. The data runs from {first} to {last}, as in {dates[0]}."
        )
    if thin:
        _name_thin_periods(() if least else partition.wanted, summary, reader)
    return summary


def write_splits(partition: Partition, periods: Iterable[tuple[Period, Sequence[Array]]], out: Path) -> Summary:
    """Write these rows as the three splits of each of these periods."""
    spool, written = partition.spool, set[int]()
    summary = Summary({}, {}, [], {}, bool((spool.rows["split"] != UNASSIGNED).any()))
    for period, chosen in periods:
        written.update(np.unique(np.concatenate([part["label"] for part in chosen])).tolist())
        summary.counts[period.name] = dict(zip(SPLITS, map(len, chosen), strict=True))
        summary.overlap[period.name] = _write(chosen, spool, out / period.name)
    labels_in = partition.reader.cleaner.labels_in
    summary.labels = sorted({name for code in written for name in labels_in(spool.answers.get(code, ""))})
    anywhere = {label: spelling for label, spelling, _ in sorted(spool.spelled) if label in summary.labels}
    summary.spellings = anywhere | _spellings(spool.spelled, spool.dates, sorted(map(Period.parse, summary.counts)))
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


def _write(chosen: Sequence[Array], spool: Spool, folder: Path) -> float | None:
    folder.mkdir(parents=True)
    overlap = Overlap(text for lines in spool.lines(chosen[TEST]) for text in _texts(lines))
    for name, part in zip(SPLITS, chosen, strict=True):
        with (folder / f"{name}.jsonl").open("wb") as file:
            for lines in spool.lines(part):
                file.write(b"".join(lines))
                if name == "train":
                    overlap.see(_texts(lines))
    write_json(folder / OVERLAP, overlap.to_dict())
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
