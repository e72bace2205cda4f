"""What a vector remembers of its period's rows: a short hash of each text, and its answer. No text is kept."""

from base64 import b64decode, b64encode
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from pydantic import model_validator
from xxhash import xxh3_64_intdigest

from registry.rows.sampling import text_hash
from registry.values.documents import RECORD_LIMIT, Document
from registry.weights.tensor import Array

ROW = np.dtype([("text", "<u8"), ("answer", "<u4"), ("trained", "?")])


def answer_code(answer: str) -> int:
    """What identifies a label or a summary."""
    return xxh3_64_intdigest(answer.encode()) >> 32


def is_held_out(text: str) -> bool:
    """Whether a text goes to the validation or the test split, unless its file's name says otherwise."""
    return text_hash(text) % 10 in (1, 2)


class Fingerprints(Document):
    """For each row: a hash of its `text`, a hash of its `answer`, and whether it was `trained` on or held out."""

    limit: ClassVar[int] = RECORD_LIMIT
    packed: str
    """The rows in order of `text`, in base 64."""
    labels: tuple[str, ...] = ()
    """A classifier's answers themselves, so that rows can be compared after a label is renamed."""

    @staticmethod
    def of(rows: Array, labels: Sequence[str]) -> "Fingerprints":
        """From an array of `ROW`. Of two rows with one text, the first counts."""
        distinct = rows[np.unique(rows["text"], return_index=True)[1]]
        return Fingerprints(packed=b64encode(distinct.tobytes()).decode(), labels=tuple(sorted(set(labels))))

    def over(self, earlier: "Fingerprints") -> "Fingerprints":
        """These rows and the earlier ones. A text that was once trained on stays so."""
        rows = np.concatenate([self.rows, earlier.rows])
        rows["trained"] |= np.isin(rows["text"], earlier.trained)
        return Fingerprints.of(rows, [*self.labels, *earlier.labels])

    @model_validator(mode="after")
    def _whole(self) -> Self:
        self.rows  # noqa: B018 - bytes that are no rows are refused where they are read
        return self

    @cached_property
    def rows(self) -> Array:
        """As an array of `ROW`."""
        return np.frombuffer(b64decode(self.packed), ROW)

    @property
    def trained(self) -> Array:
        """The hashes of the texts that were trained on."""
        return np.asarray(self.rows["text"][self.rows["trained"]])
