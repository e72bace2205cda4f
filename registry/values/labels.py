"""When two spellings are one label, and what a series' labels are called now."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Annotated, Any

from pydantic import AfterValidator

from registry.values.documents import Value


@lru_cache(maxsize=4096)
def label_key(label: str) -> str:
    """A label, regardless of case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", label).lower().split())


@lru_cache(maxsize=4096)
def same_label(label: str) -> str:
    """A key that is equal for all spellings of one label, such as 1, 1.0 and True."""
    key = re.sub(r"^(-?\d+)\.0$", r"\1", label_key(label))
    return {"true": "1", "false": "0"}.get(key, key)


def _by_same_label(values: dict[str, Any]) -> dict[str, Any]:
    return {same_label(label): value for label, value in values.items()}


class Blend(Value):
    """How the logits of merged labels become one: a weight for each, and a constant.

    What the weights lack of 1 goes to the mean of the other labels' logits.
    """

    weights: dict[str, float]
    shift: float

    @property
    def by_label(self) -> dict[str, float]:
        """The weights, by `same_label`."""
        return _by_same_label(self.weights)


class LabelMap(Value):
    """What has become of a series' labels. It applies alike to vectors and to rows, whichever name they use."""

    names: Annotated[dict[str, str], AfterValidator(_by_same_label)] = {}
    """The present name for each former one, by `same_label`. Two with one name are merged."""
    retired: Annotated[tuple[str, ...], AfterValidator(lambda labels: tuple(map(same_label, labels)))] = ()
    blends: dict[str, Blend] = {}
    """A blend for each set of merged labels that some head has. A blend is found by the keys of its weights."""

    def __bool__(self) -> bool:
        return bool(self.names or self.retired)

    def name(self, label: str) -> str:
        """What a label is called now."""
        return self.names.get(same_label(label), label)

    def served_name(self, label: str) -> str | None:
        """The name that models give a label now, or None if it is retired."""
        return None if self.is_retired(label) else self.name(label)

    def is_retired(self, label: str) -> bool:
        """Whether no model gives it any more."""
        return same_label(self.name(label)) in self.retired

    def present(self, labels: Iterable[str]) -> list[str]:
        """The labels that are not retired, each once and by its present name. Of two spellings, the first counts."""
        found: dict[str, str] = {}
        for label in labels:
            if not self.is_retired(label):
                found.setdefault(same_label(self.name(label)), self.name(label))
        return list(found.values())
