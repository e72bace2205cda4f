"""Rows to train or score on."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice
from pathlib import Path

from registry.errors import InputError
from registry.tasks.base import Row
from registry.values.documents import digest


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


class Splits:
    """A folder of splits by period, of which each is read once and up to a cap."""

    def __init__(self, folder: Path, most: Mapping[str, int | None] | None = None) -> None:
        self.folder, self.most = folder, most or {}
        self._samples = cache(lambda period, split: Sample(self._read(period, split)))

    def has(self, period: str, split: str) -> bool:
        """Whether a period has any rows in that split."""
        return bool(self._samples(period, split).rows)

    def sample(self, period: str, split: str) -> Sample:
        """The rows of one period's split. They are in random order, so the first ones are a fair sample."""
        if not self.has(period, split):
            remedy = "Add data for it, or leave it out" if self.folder.is_dir() else "Run `dvc repro`"
            raise InputError(f"{period} has no {split} rows in {self.folder}. {remedy}.")
        return self._samples(period, split)

    def _read(self, period: str, split: str) -> list[Row]:
        if not (path := self.folder / period / f"{split}.jsonl").is_file():
            return []
        with path.open("rb") as file:
            return [json.loads(line) for line in islice(file, self.most.get(split))]


class HalvedSplits(Splits):
    """For data that nothing was trained on: all of a period's rows, half to choose on and half to confirm on."""

    def _read(self, period: str, split: str) -> list[Row]:
        if split == "train":
            return []
        read = super()._read
        pool = [row for part in ("train", "validation", "test") for row in read(period, part)]
        return pool[split == "test" :: 2][: self.most.get(split)]
