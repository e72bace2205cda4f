"""Which rows of a table belong together: the revisions of one row, and the rows of one conversation."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import pandas
from pandas import DataFrame

from registry.data.sampling import text_hash
from registry.data.tables.messages import openings_of

_TIME = r"(?i)(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))?\s*(?:([ap])\.?m)?"
_WORDS_OF_AN_OPENING = 3
_MOST_SEQUELS = 10
"""An opening with more different sequels than this is a common phrase, and not one conversation's."""


def moments_of(rows: DataFrame) -> "pandas.Series":
    """A number that puts rows in order of the `time` that their date cells had, or else of their `day`."""
    time = rows["time"].astype(str)
    iso = time.where(time.str.match(r"\d{4}-\d\d-\d\d"))
    instants = pandas.to_datetime(iso, format="ISO8601", utc=True, errors="coerce")
    parts = time.str.extract(_TIME)
    hours, minutes, seconds = (pandas.to_numeric(parts[number]).fillna(0) for number in range(3))
    hours = hours.where(parts[3].isna(), hours % 12 + 12 * (parts[3].str.lower() == "p"))
    by_clock = (rows["day"] - 719_163) * 86_400.0 + 3600 * hours + 60 * minutes + seconds
    # A count of seconds or of days, or a compact timestamp, is in order among its like.
    numbers = pandas.to_numeric(time, errors="coerce")
    if numbers.notna().all():
        return numbers
    return (instants - pandas.Timestamp(0, tz="UTC")).dt.total_seconds().fillna(by_clock)


def is_revision(text: str, earlier: str) -> bool:
    """Whether two texts have most of their words in common."""
    words = set(text.lower().split())
    earlier_words = set(earlier.lower().split())
    return len(words & earlier_words) > len(words | earlier_words) / 2


def groups_of(texts: Iterable[str]) -> "np.ndarray":
    """For each text of a conversation, the hash of the first of its openings that tells it from other conversations."""
    openings = [[(text_hash(text), words) for text, words in openings_of(text)] for text in texts]
    sequels = defaultdict[int, set[int]](set)
    for own in openings:
        for (opening, _), (sequel, _) in pairwise(own):
            sequels[opening].add(sequel)

    def first(own: list[tuple[int, int]]) -> int:
        telling = (key for key, words in own if words >= _WORDS_OF_AN_OPENING and len(sequels[key]) <= _MOST_SEQUELS)
        return next(telling, own[-1][0])

    return np.array(list(map(first, openings)), np.uint64)
