"""Compare rows in hand with those that a vector remembers, whatever has since become of their labels."""

from collections.abc import Iterable
from functools import cache

import numpy as np

from registry.rows.fingerprints import Fingerprints, answer_code
from registry.tasks.base import Kind
from registry.values.labels import LabelMap, same_label
from registry.weights.tensor import Array

_MIX = np.uint64(0x9E3779B97F4A7C15)


class RowKeys:
    """Gives each row one number for its text and its answer together, with labels by their present names."""

    def __init__(self, kind: Kind, changes: LabelMap) -> None:
        def code(answer: str) -> int:
            labels = kind.cleaner.labels_in(answer)
            present = sorted(map(same_label, changes.present(labels)))
            return answer_code("\n".join(present)) if present or not labels else -1

        self._code = cache(code)

    def of(self, texts: Array, answers: Array, labels: Iterable[str]) -> Array:
        """From the hashes of texts and of answers. A row whose label was retired gets 0."""
        present = {answer_code(label): self._code(label) for label in labels}
        distinct, places = np.unique(answers, return_inverse=True)
        codes = np.array([present.get(code, code) for code in distinct.tolist()], np.int64)[places]
        return np.where(codes < 0, 0, texts ^ (codes.astype(np.uint64) * _MIX)).astype(np.uint64)

    def remembered(self, record: Fingerprints) -> Array:
        """Those of a record's rows."""
        return self.of(record.rows["text"], record.rows["answer"], record.labels)

    def trained(self, record: Fingerprints) -> set[int]:
        """Those of the rows that were trained on."""
        return set(self.remembered(record)[record.rows["trained"]].tolist()) - {0}
