"""A table's rows by period, then by split.

A row's split and its place there follow from a hash of its text, so the order of the input does not matter, and later
rows change no earlier split.
"""

from collections.abc import Sequence
from datetime import date
from typing import IO

import numpy as np

from pipelines.data.periods import anchor_of, period_of, periods_by
from pipelines.data.spool import UNASSIGNED, Spool
from registry.errors import warn
from registry.rows.file_names import SPLITS
from registry.rows.fingerprints import answer_code
from registry.rows.reader import Reader
from registry.values.period import Period
from registry.weights.tensor import Array

TRAIN, VALIDATION, TEST = range(3)
NO_ANSWER = answer_code("")


class Partition:
    """All of a reader's rows, each text once. The texts wait in `file`.

    `periods` is a list, or a length such as `year`. Ranges of years count from `first_year`, or else from the data's.
    """

    def __init__(self, reader: Reader, periods: Sequence[Period] | str, file: IO[bytes], first_year: int = 0) -> None:
        lengths = [period_of(periods, date(2000, 1, 1))] if isinstance(periods, str) else periods
        self.reader, self.spool = reader, Spool(reader, file, finest=min(period.length for period in lengths))
        rows, dates = self.spool.rows, self.spool.dates
        dates = dates if min(period.end - period.start for period in lengths).days == 1 else list(map(anchor_of, dates))
        starts, ends = (np.array([getattr(d, side).toordinal() for d in dates], np.int32) for side in ("start", "end"))
        order = _in_order(rows, starts, reader.data.repeats)
        reader.dropped.add("a text that came earlier", count=len(rows) - len(order))
        self.wanted = periods_by(periods, dates, first_year) if isinstance(periods, str) else periods
        self.places: dict[Period, Array] = {}
        """Where in the spool the rows of each period lie, if it has any."""
        days, placed = starts[rows["date"][order]], np.zeros(len(order), bool)
        for period in self.wanted:
            span = slice(*np.searchsorted(days, [period.start.toordinal(), period.end.toordinal()]))
            inside = ends[rows["date"][order[span]]] <= period.end.toordinal()
            placed[span] |= inside
            if inside.any():
                self.places[period] = order[span][inside]
        for code, count in zip(*np.unique(rows["date"][order[~placed]], return_counts=True), strict=True):
            if any(dates[code].start < period.end and period.start < dates[code].end for period in self.wanted):
                reader.dropped.add("a date that spans more than one period", dates[code].name, int(count))
        reader.dropped.report()

    def rows(self, period: Period) -> Array:
        """Those of a period."""
        return np.asarray(self.spool.rows[self.places[period]])

    def splits(self, rows: Array) -> list[Array]:
        """Some rows in three splits: 80, 10 and 10 in a hundred, unless the source has its own."""
        tenth, splits, data = rows["text"] % 10, rows["split"].copy(), self.reader.data
        carved = [wanted for wanted in (VALIDATION, TEST) if not (splits == wanted).any()]
        for wanted in (VALIDATION, TEST):
            donors = (TRAIN, UNASSIGNED) if wanted in carved else (UNASSIGNED,)
            splits[np.isin(splits, donors) & (tenth == wanted)] = wanted
        splits[splits == UNASSIGNED] = TRAIN
        chosen = []
        for number, name in enumerate(SPLITS):
            part = rows[splits == number]
            part = part[np.argsort(part["text"], kind="stable")]
            if data.balance:
                part = part[np.argsort(_rank_within(part["label"]), kind="stable")]
            chosen.append(part[: getattr(data.max_rows, name)])
        return chosen


def _in_order(rows: Array, starts: Array, repeats: str) -> Array:
    """The positions of the earliest row of each text, or of all, in order of date. Copies get the earliest's split."""
    order = np.argsort(rows["text"])
    texts = rows["text"][order]
    first = np.concatenate([[True], texts[1:] != texts[:-1]])
    repeated = ~(first & np.append(first[1:], True))
    copies = rows[order[repeated]]
    by_age = np.lexsort((copies["rest"], copies["split"], starts[copies["date"]], copies["text"]))
    order[repeated] = order[repeated][by_age]
    if repeats == "keep":
        rows["split"][order] = rows["split"][order[first]][np.cumsum(first) - 1]
    else:
        _settle_answers(rows, order[repeated], starts, correcting=repeats == "correct")
    kept: Array = order if repeats == "keep" else order[first]
    return kept[np.argsort(starts[rows["date"][kept]], kind="stable")]


def _settle_answers(rows: Array, places: Array, starts: Array, correcting: bool) -> None:
    """Say which copies of a text disagree. With `correcting`, the earliest takes the answer of the latest."""
    copies = rows[places]
    answered = copies[(copies["label"] != NO_ANSWER) | (copies["summary"] != NO_ANSWER)]
    answered = answered[np.lexsort((answered["offset"], starts[answered["date"]], answered["text"]))]
    same = answered["text"][1:] == answered["text"][:-1]
    if conflicts := len(np.unique(answered["text"][1:][same & (answered["label"][1:] != answered["label"][:-1])])):
        outcome = "The latest counts." if correcting else "The earliest counts, unless `data.repeats` is `correct`."
        warn(
            f"Conflicting labels: {conflicts} {'text has' if conflicts == 1 else 'texts have'} more than one. {outcome}"
        )
    if correcting and len(answered):
        latest = answered[np.append(~same, True)]
        earliest = places[np.searchsorted(copies["text"], latest["text"])]
        differs = (rows["label"][earliest] != latest["label"]) | (rows["summary"][earliest] != latest["summary"])
        for field in ("offset", "size", "rest", "label", "summary"):
            rows[field][earliest[differs]] = latest[field][differs]


def _rank_within(groups: Array) -> Array:
    order = np.argsort(groups, kind="stable")
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks
