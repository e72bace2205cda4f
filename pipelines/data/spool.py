"""Rows on their way into splits. Their texts wait on disk, and memory holds a few numbers for each."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction
from json.encoder import encode_basestring
from typing import IO

import numpy as np
from tqdm import tqdm
from xxhash import xxh3_64_intdigest

from registry.rows.file_names import SPLITS
from registry.rows.fingerprints import answer_code
from registry.rows.reader import DatedBatch, Reader
from registry.values.labels import same_label
from registry.values.period import Period
from registry.weights.tensor import Array

MAX_LABELS = 1000
UNASSIGNED = len(SPLITS)
_ROW = np.dtype(
    [
        ("text", "u8"),
        ("offset", "u8"),
        *((n, "u4") for n in ("size", "rest", "date", "label", "summary")),
        ("split", "u1"),
    ]
)
_PASS_BYTES = 4 << 20


class Spool:
    """All of a reader's rows, in a temporary file."""

    def __init__(self, reader: Reader, file: IO[bytes], finest: Fraction) -> None:
        self._file, self._reader = file, reader
        self._labels: set[str] = set()
        self.answers: dict[int, str] = {}
        """What rows have as their `label`, by its code. Beyond `MAX_LABELS` labels, only some."""
        self.spelled: Counter[tuple[str, str, int]] = Counter()
        """How often each label is written in each way on each date."""
        packed = bytearray()
        with tqdm(desc="Reading", unit=" rows", leave=False, delay=1) as bar:
            for batch in reader.batches(finest=finest):
                packed += self._add(batch).tobytes()
                bar.update(len(batch.dates))
        file.flush()
        self.rows: Array = np.frombuffer(packed, _ROW)
        """For each: hashes of its `text`, `label`, `summary` and all the `rest`; its `date`, `split` and place."""
        self.dates: Sequence[Period] = reader.dates.periods()
        self._respelled = self._unite_labels()

    def lines(self, rows: Array) -> Iterator[list[bytes]]:
        """Some rows as JSON Lines, a few megabytes at a time."""
        openings, file = [b'{"date": "%s", ' % date.name.encode() for date in self.dates], self._file.fileno()
        passes = np.cumsum(rows["size"], dtype=np.int64) // _PASS_BYTES
        for part in np.split(rows, np.flatnonzero(np.diff(passes)) + 1) if len(rows) else ():
            places = zip(part["date"].tolist(), part["size"].tolist(), part["offset"].tolist(), strict=True)
            lines = [openings[date] + os.pread(file, size - 1, offset + 1) + b"\n" for date, size, offset in places]
            for old, new in self._respelled:
                lines = [line.replace(old, new) for line in lines]
            yield lines

    def _add(self, batch: DatedBatch) -> Array:
        fields, rows = batch.rows.fields, np.zeros(len(batch.dates), _ROW)
        members = [
            [f', "{role}": {encode_basestring(value)}' if value else "" for value in values]
            for role, values in fields.items()
        ]
        lines = [f"{{{joined[2:]}}}".encode() for joined in map("".join, zip(*members, strict=True))]
        rows["text"] = list(map(xxh3_64_intdigest, map(str.encode, _singly_spaced(fields["text"]))))
        rows["rest"] = np.array(list(map(xxh3_64_intdigest, lines)), np.uint64) >> 32
        rows["size"], rows["date"] = list(map(len, lines)), batch.dates
        rows["offset"] = self._file.tell() + np.cumsum(rows["size"], dtype=np.uint64) - rows["size"]
        rows["split"] = SPLITS.index(batch.split) if batch.split else UNASSIGNED
        answers = fields.get("label") or [""] * len(rows)
        codes = {answer: answer_code(answer) for answer in set(answers)}
        rows["label"] = [codes[answer] for answer in answers]
        rows["summary"] = list(map(answer_code, fields["summary"])) if "summary" in fields else answer_code("")
        if "label" in fields and len(self._labels) <= MAX_LABELS:
            self.answers |= {code: answer for answer, code in codes.items() if answer}
            cleaner = self._reader.cleaner
            for (text, date), count in Counter(zip(batch.rows.cells["spelling"], batch.dates, strict=True)).items():
                for spelling in cleaner.spellings(text) if text else ():
                    self._labels.add(label := cleaner.word(spelling))
                    self.spelled[label, spelling, date] += count
        self._file.write(b"".join(lines))
        return rows

    def _unite_labels(self) -> list[tuple[bytes, bytes]]:
        """Where the data has both 1 and 1.0, the earlier spelling is the label, so that later rows rename nothing."""
        alike, respelled = defaultdict[str, dict[str, None]](dict), []
        self.spelled = Counter({key: count for key, count in self.spelled.items() if key[0]})
        for label, _, _ in sorted(self.spelled, key=lambda key: (self.dates[key[2]], key[0])):
            alike[same_label(label)][label] = None
        for first, other in ((next(iter(labels)), other) for labels in alike.values() for other in list(labels)[1:]):
            self.rows["label"][self.rows["label"] == answer_code(other)] = answer_code(first)
            self.spelled = Counter({key: count for key, count in self.spelled.items() if key[0] != other})
            respelled.append((f'"label": "{other}"'.encode(), f'"label": "{first}"'.encode()))
        return respelled


def _singly_spaced(texts: list[str]) -> list[str]:
    """Texts that differ only in their spacing are one text. The only space that can be printed is the plain one."""
    joined = "".join(texts)
    return texts if joined.isprintable() and "  " not in joined else [" ".join(text.split()) for text in texts]
