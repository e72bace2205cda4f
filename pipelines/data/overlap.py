"""The contamination check: how many test texts share a run of words with the training texts."""

from collections.abc import Iterable, Iterator
from itertools import islice

WORDS = 13
_TEXTS, _WORDS_OF_A_TEXT = 1000, 1000


class Overlap:
    """The share of test texts that overlap a training text.

    Holds the n-grams of the first test texts, which are a random sample, and sees each training text once.
    """

    def __init__(self, test_texts: Iterable[str]) -> None:
        self._tests = [set(islice(_ngrams(text), _WORDS_OF_A_TEXT)) for text in islice(test_texts, _TEXTS)]
        self._unseen: set[int] = set().union(*self._tests)

    def see(self, training_text: str) -> None:
        """Take in one training text."""
        self._unseen.difference_update(_ngrams(training_text))

    @property
    def share(self) -> float | None:
        """None without test texts."""
        return sum(not test <= self._unseen for test in self._tests) / len(self._tests) if self._tests else None

    def to_dict(self) -> dict[str, float | None]:
        return {"words": WORDS, "test_texts": len(self._tests), "share": self.share}


def _ngrams(text: str) -> Iterator[int]:
    words = text.lower().split()
    return map(hash, zip(*(words[start:] for start in range(WORDS)), strict=False))
