"""Rows to train or score on."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from registry.errors import InputError
from registry.history import unseen
from registry.rows.file_names import SPLITS
from registry.rows.fingerprints import ROW, Fingerprints, answer_code
from registry.rows.sampling import text_hash
from registry.tasks.base import Row
from registry.values.documents import digest
from registry.weights.tensor import Array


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
    """A folder of splits by period, of which each is read once and up to a cap.

    Texts whose hashes are among the `seen` ones are kept out of the validation and test splits.
    """

    def __init__(self, folder: Path, most: Mapping[str, int | None] | None = None, seen: Array | None = None) -> None:
        self.folder, self.most, self.seen = folder, most or {}, seen
        self.left_out = 0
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

    def rows(self, period: str, *splits: str) -> list[Row]:
        """The rows of some of a period's splits, if it has any."""
        return [row for split in splits for row in self._samples(period, split).rows]

    def fingerprints(self, periods: Sequence[str]) -> Fingerprints:
        """Those of all the rows of some periods."""
        rows = [(row, split == "train") for split in SPLITS for period in periods for row in self._read(period, split)]
        found = [
            (text_hash(r["text"]), answer_code(r.get("label") or r.get("summary", "")), trained) for r, trained in rows
        ]
        return Fingerprints.of(np.array(found, ROW), [row["label"] for row, _ in rows if "label" in row])

    def _read(self, period: str, split: str) -> list[Row]:
        if not (path := self.folder / period / f"{split}.jsonl").is_file():
            return []
        with path.open("rb") as file:
            rows = [json.loads(line) for line in islice(file, self.most.get(split))]
        fresh = rows if self.seen is None or split == "train" else unseen(rows, self.seen)
        self.left_out += len(rows) - len(fresh)
        return fresh


class HalvedSplits(Splits):
    """For data that nothing was trained on: all of a period's rows, half to choose on and half to confirm on."""

    def _read(self, period: str, split: str) -> list[Row]:
        if split == "train":
            return []
        read = super()._read
        pool = [row for part in ("train", "validation", "test") for row in read(period, part)]
        return pool[split == "test" :: 2][: self.most.get(split)]
