"""Rows to train or score on."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import islice
from pathlib import Path

from registry.data.history import unseen
from registry.errors import InputError
from registry.tasks.base import Row
from registry.values.documents import digest
from registry.weights.tensor import Array

_MOST_HELD_OUT = 1000


@dataclass(frozen=True, eq=False)
class Sample:
    """Some rows, with an id that follows from their content."""

    rows: Sequence[Row]

    @cached_property
    def id(self) -> str:
        return digest(self.rows)

    def texts(self) -> "Sample":
        """The same rows without their answers."""
        return Sample([{"text": row["text"]} for row in self.rows])


@dataclass
class Splits:
    """A folder of splits by period, of which each is read once."""

    folder: Path
    most: Mapping[str, int | None] = field(default_factory=dict)
    """The most rows to read of each split."""
    seen: Array | None = None
    """The hashes of texts that are kept out of the validation and test splits."""
    write: Callable[[str], object] = lambda _: None
    """Called with a period that has no folder yet."""
    relabel: Callable[[list[Row]], list[Row]] = lambda rows: rows

    def __post_init__(self) -> None:
        self.left_out = 0
        self._samples = cache(lambda period, split: Sample(self._read(period, split)))

    def path(self, period: str, split: str) -> Path:
        """The file of one period's split."""
        if not (self.folder / period).exists():
            self.write(period)
        return self.folder / period / f"{split}.jsonl"

    def has(self, period: str, split: str) -> bool:
        """Whether a period has any rows in that split."""
        return bool(self._samples(period, split).rows)

    def sample(self, period: str, split: str) -> Sample:
        """The rows of one period's split. They are in random order, so the first ones are a fair sample."""
        if not self.has(period, split):
            remedy = "Add data for it, or leave it out" if self.folder.is_dir() else "Run `dvc repro`"
            raise InputError(f"{period} has no {split} rows in {self.folder}. {remedy}.")
        return self._samples(period, split)

    def rows(self, period: str, *splits: str) -> list[Row]:
        """The rows of some of a period's splits, if it has any."""
        return [row for split in splits for row in self._samples(period, split).rows]

    def held_out(self, period: str) -> list[Sample]:
        """A period's validation and test rows, as far as it has any, and up to a thousand of each."""
        parts = (self.rows(period, split)[:_MOST_HELD_OUT] for split in ("validation", "test"))
        return [Sample(rows) for rows in parts if rows]

    def _read(self, period: str, split: str) -> list[Row]:
        if not (path := self.path(period, split)).is_file():
            return []
        with path.open("rb") as file:
            rows = self.relabel([json.loads(line) for line in islice(file, self.most.get(split))])
        fresh = rows if self.seen is None or split == "train" else unseen(rows, self.seen)
        self.left_out += len(rows) - len(fresh)
        return fresh


class HalvedSplits(Splits):
    """Splits of data that nothing was trained on: half of a period's rows to choose on, and half to confirm on."""

    def _read(self, period: str, split: str) -> list[Row]:
        if split == "train":
            return []
        read = super()._read
        pool = [row for part in ("train", "validation", "test") for row in read(period, part)]
        return pool[split == "test" :: 2][: self.most.get(split)]
