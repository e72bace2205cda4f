"""A table as splits: for each period, its rows to train, validate and test on.

A row's split and its place there follow from a hash of its text, so the order of the input does not matter, and later
rows change no earlier split.
"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pandas import DataFrame

from pipelines.data.overlap import WORDS, Overlap
from pipelines.data.periods import periods_by
from pipelines.data.table import latest_rows, read_rows, without_repeats
from registry.errors import some, warn
from registry.files import write_json
from registry.rows.file_names import OVERLAP, SPLITS
from registry.rows.reader import Reader
from registry.rows.sampling import HELD_OUT_TENTHS
from registry.rows.settings import Data
from registry.tables.fields import Cleaner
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
    rows = rows.sort_values(["text_hash", "day"], kind="stable", ignore_index=True)
    first = rows["text_hash"].searchsorted(rows["text_hash"])
    first_copy = rows[["origin", "split"]].iloc[first].set_axis(rows.index)
    splits = first_copy["split"]
    for name, tenth in HELD_OUT_TENTHS.items():
        is_given = (first_copy["split"] == name).groupby(rows["period"]).transform("any")
        is_free = (splits == "") | ((splits == "train") & ~is_given)
        is_drawn = is_free & (first_copy["origin"] % 10 == tenth)
        # Rows beyond the cap are spared only if training has no cap of its own, and so has a use for them.
        if (cap := getattr(data.max_rows, name)) and not data.max_rows.train:
            place = first_copy["origin"][is_drawn].groupby(rows["period"]).rank(method="dense").reindex(rows.index)
            is_drawn &= ~(place.to_numpy()[first] > cap)
        splits = splits.mask(is_drawn, name)
    rows = without_repeats(rows.assign(split=splits.replace("", "train")), data.repeats)
    if data.balance:
        rank = rows.groupby(["period", "split", rows["label"].map(same_label)]).cumcount()
        rows = rows.loc[rank.sort_values(kind="stable").index]
    caps = rows["split"].map({name: cap or len(rows) for name, cap in data.max_rows}).astype(int)
    return rows[rows.groupby(["period", "split"]).cumcount() < caps]


def read_splits(reader: Reader, periods: Sequence[Period] | str) -> DataFrame:
    """A reader's rows with their splits. `periods` is a list, or a length such as `year`."""
    return assign_splits(latest_rows(reader, read_rows(reader, periods)), reader.data)


def write_splits(rows: DataFrame, reader: Reader, out: Path) -> Summary:
    """Write each period's splits into `out`, with their overlap."""
    summary = Summary.of(rows, type(reader.cleaner))
    if not reader.cleaner.labels:
        rows = rows.assign(label=reader.cleaner.renamed_column(rows["label"], same_label))
    for period, own in rows.groupby("period"):
        write_period(own, out / period)
        overlap = Overlap(own.loc[own["split"] == "test", "text"])
        overlap.see(own.loc[own["split"] == "train", "text"])
        write_json(out / period / OVERLAP, overlap.to_dict())
        summary.overlap[period] = overlap.share
    return summary


def write_period(rows: DataFrame, folder: Path) -> None:
    """Write one period's three splits as JSON Lines."""
    folder.mkdir(parents=True)
    for name in SPLITS:
        own = rows[rows["split"] == name]
        with (folder / f"{name}.jsonl").open("w", encoding="utf-8") as file:
            for values in zip(*(own[column].tolist() for column in _FIELDS), strict=True):
                file.write(_to_json({key: value for key, value in zip(_FIELDS, values, strict=True) if value}) + "\n")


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
