"""Rows to train or score on."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from registry.documents import digest
from registry.errors import InputError
from registry.tasks import Row


@dataclass(frozen=True, eq=False)
class Sample:
    rows: Sequence[Row]

    @cached_property
    def id(self) -> str:
        return digest(self.rows)

    def texts(self) -> "Sample":
        """Without the answers."""
        return Sample([{"text": row["text"]} for row in self.rows])


def read_split(folder: Path, period: str, split: str, most: int | None = None) -> Sample:
    """A split's rows are in random order, so its first ones are a fair sample."""
    path = folder / period / f"{split}.jsonl"
    if not path.is_file():
        raise InputError(f"There is no split {path}. Run `dvc repro`.")
    with path.open("rb") as file:
        rows = [json.loads(line) for line in islice(file, most)]
    if not rows:
        raise InputError(f"{period} has no {split} rows. Add data for it, or leave it out.")
    return Sample(rows)
