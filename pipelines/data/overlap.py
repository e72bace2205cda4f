"""The contamination check: how many test texts share a run of words with the training texts."""

from collections.abc import Iterable, Iterator
from itertools import islice

WORDS = 13
_TEXTS = 1000
_WORDS_OF_A_TEXT = 1000
_STRIDE = 4
_PART = WORDS - _STRIDE + 1
"""Every run of `WORDS` holds a run this long that starts just before a multiple of the stride."""


class Overlap:
    """The share of test texts that overlap a training text.

    Holds the n-grams of the first test texts, which are a random sample, and sees each training text once.
    """

    def __init__(self, test_texts: Iterable[str]) -> None:
        most = _WORDS_OF_A_TEXT + WORDS - 1
        texts = [text.lower().split(maxsplit=most)[:most] for text in islice(test_texts, _TEXTS)]
        self._tests = [set(_runs(words, WORDS)) for words in texts]
        self._unseen: set[int] = set().union(*self._tests)
        self._parts = {run for words in texts for run in _runs(words, _PART)}

    def see(self, training_texts: Iterable[str]) -> None:
        """Take in some training texts. Most are ruled out by a few of their shorter runs."""
        for text in training_texts if self._unseen else ():
            words = tuple(text.lower().split())
            for start in range(_STRIDE - 1, len(words) - _PART + 1, _STRIDE):
                if hash(words[start : start + _PART]) in self._parts:
                    self._unseen.difference_update(_runs(words, WORDS))
                    break

    @property
    def share(self) -> float | None:
        """The share of test texts that overlap with training texts, or None if there are no test texts."""
        return sum(not test <= self._unseen for test in self._tests) / len(self._tests) if self._tests else None

    def to_dict(self) -> dict[str, float | None]:
        return {"words": WORDS, "test_texts": len(self._tests), "share": self.share}


def _runs(words: Iterable[str], length: int) -> Iterator[int]:
    return map(hash, zip(*(islice(words, start, None) for start in range(length)), strict=False))
