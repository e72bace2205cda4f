"""A table as splits: for each period, its rows to train, validate and test on.

A row's split and its place there follow from a hash of its text, so the order of the input does not matter, and later
rows change no earlier split.
"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import pandas
from pandas import DataFrame

from pipelines.data.overlap import WORDS, Overlap
from pipelines.data.periods import periods_by
from pipelines.data.shelf import Shelf, in_parts
from pipelines.data.table import latest_rows, read_rows, reorder, without_repeats
from registry.data.file_names import OVERLAP, SPLITS
from registry.data.reader import Reader
from registry.data.sampling import HELD_OUT_TENTHS
from registry.data.settings import Data
from registry.data.tables.fields import Cleaner
from registry.errors import some, warn
from registry.store.files import write_json
from registry.values.display import Result
from registry.values.labels import same_label
from registry.values.names import fold
from registry.values.period import Period

THIN = {"train": 50, "test": 10}
_FIELDS = ("date", "text", "label", "summary", "id")
_to_json = json.JSONEncoder(ensure_ascii=False).encode


@dataclass(repr=False)
class Summary(Result):
    """What some splits hold."""

    counts: dict[str, dict[str, int]]
    """The rows of each period's splits."""
    labels: Counter[str]
    """The rows of each label, in its commonest spelling in the first period that has it."""
    overlap: dict[str, float | None] = field(default_factory=dict)

    @staticmethod
    def of(rows: DataFrame, cleaner: type[Cleaner]) -> "Summary":
        """Count rows that have their splits."""
        sizes = rows.groupby(["period", "split"]).size()
        periods = sorted(rows["period"].unique(), key=Period.parse)
        counts = {period: {split: int(sizes.get((period, split), 0)) for split in SPLITS} for period in periods}
        votes = Counter[tuple[Period, str]]()
        for (period, answer), count in rows.groupby(["period", "label"]).size().items():
            votes.update({(Period.parse(period), label): count for label in cleaner.labels_in(answer)})
        spellings: dict[str, str] = {}
        labels = Counter[str]()
        for period, label in sorted(votes, key=lambda vote: (vote[0], -votes[vote], vote[1])):
            labels[spellings.setdefault(same_label(label), label)] += votes[period, label]
        return Summary(counts, labels)

    def to_dict(self) -> dict[str, Any]:
        return self.counts

    def records(self) -> list[dict[str, Any]]:
        return [{"period": period, **counts} for period, counts in self.counts.items()]

    def shown(self) -> list[dict[str, Any]]:
        shares = {period: f"{share:.1%}" for period, share in self.overlap.items() if share is not None}
        column = f"test texts with a {WORDS}-gram from train"
        return [row | {column: shares.get(row["period"])} for row in self.records()]


def assign_splits(rows: DataFrame, data: Data) -> DataFrame:
    """The rows that are used, each with its `split`, unless its file's name gave one.

    A tenth go to each held-out split, until that is full. The others are for training.
    """
    order = np.lexsort((rows["origin"] * (rows["group"] != 0), rows["day"], rows["text_hash"]))
    rows = rows.reset_index(drop=True)
    reorder(rows, order)
    del order
    rows["split"] = _splits_of(rows, data).astype(rows["split"].dtype.name)
    rows = without_repeats(rows, data.repeats)
    if data.balance:
        rank = rows.groupby(["period", "split", rows["label"].map(same_label)]).cumcount()
        rows = rows.loc[rank.sort_values(kind="stable").index]
    for name, cap in data.max_rows:
        if cap:
            own = rows.loc[rows["split"] == name, ["period"]]
            rows = rows[~rows.index.isin(own.index[own.groupby("period").cumcount() >= cap])]
    return rows


def _splits_of(rows: DataFrame, data: Data) -> "pandas.Series":
    """The copies of a text, which lie together, have the split of the first."""
    hashes = rows["text_hash"].to_numpy()
    first = hashes.searchsorted(hashes).astype(np.uint32)
    lots = np.where(rows["group"], rows["group"], rows["origin"])[first]
    splits = given = pandas.Series(pandas.Categorical(rows["split"], ["", *SPLITS]).take(first))
    for name, tenth in HELD_OUT_TENTHS.items():
        is_given = rows["period"].isin(rows["period"][given == name].unique())
        is_drawn = ((splits == "") | ((splits == "train") & ~is_given)) & (lots % 10 == tenth)
        # Rows beyond the cap are spared only if training has no cap of its own, and so has a use for them.
        if (cap := getattr(data.max_rows, name)) and not data.max_rows.train:
            drawn = rows.loc[is_drawn, ["period"]].assign(lot=lots[is_drawn])
            places = drawn.groupby("period")["lot"].rank(method="dense")
            is_drawn &= ~np.isin(first, places.index[places > cap])
        splits = splits.mask(is_drawn, name)
    return splits.mask(splits == "", "train")


def read_splits(reader: Reader, periods: Sequence[Period] | str, shelf: Shelf | None = None) -> DataFrame:
    """A reader's rows with their splits. `periods` is a list, or a length such as `year`."""
    return assign_splits(latest_rows(reader, read_rows(reader, periods, shelf=shelf)), reader.data)


def split_into(out: Path, reader: Reader, periods: Sequence[Period] | str) -> Summary:
    """Write a reader's rows as splits. Their texts wait on the disk."""
    with TemporaryFile(dir=out) as file:
        return write_splits(read_splits(reader, periods, shelf := Shelf(file)), reader, out, shelf)


def write_splits(rows: DataFrame, reader: Reader, out: Path, shelf: Shelf | None = None) -> Summary:
    """Write each period's splits into `out`, with their overlap."""
    summary = Summary.of(rows, type(reader.cleaner))
    for period in summary.counts:
        own = rows[rows["period"] == period]
        if not reader.cleaner.labels:
            own = own.assign(label=reader.cleaner.renamed_column(own["label"], same_label))
        write_period(own, out / period, shelf)
        test, train = (in_parts(own[own["split"] == name], shelf) for name in ("test", "train"))
        overlap = Overlap(text for part in test for text in part["text"].tolist())
        overlap.see(text for part in train for text in part["text"].tolist())
        write_json(out / period / OVERLAP, overlap.to_dict())
        summary.overlap[period] = overlap.share
    return summary


def write_period(rows: DataFrame, folder: Path, shelf: Shelf | None = None) -> None:
    """Write one period's three splits as JSON Lines."""
    folder.mkdir(parents=True)
    for name in SPLITS:
        with (folder / f"{name}.jsonl").open("w", encoding="utf-8") as file:
            for part in in_parts(rows[rows["split"] == name], shelf):
                for values in zip(*(part[column].tolist() for column in _FIELDS), strict=True):
                    file.write(_to_json({key: cell for key, cell in zip(_FIELDS, values, strict=True) if cell}) + "\n")


def warn_of_oddities(summary: Summary, wanted: Sequence[Period] | str, data: Data) -> None:
    """Warn of empty and thin periods, and of labels that may be one."""
    periods = periods_by(wanted, list(map(Period.parse, summary.counts))) if isinstance(wanted, str) else wanted
    if empty := [period for period in periods if period.name not in summary.counts]:
        warn(f"No rows for {some(empty, 12)}.")
    least = {name: min(rows, getattr(data.max_rows, name) or rows) for name, rows in THIN.items()}
    if thin := [period for period, counts in summary.counts.items() if any(counts[n] < least[n] for n in least)]:
        warn(f"Thin periods, with under {least['train']} training or {least['test']} test rows: {some(thin, 12)}.")
    spellings = Counter(map(fold, summary.labels))
    if alike := sorted(repr(label) for label in summary.labels if spellings[fold(label)] > 1):
        warn(f"The labels {some(alike)} differ only in punctuation, and count as different ones.")
