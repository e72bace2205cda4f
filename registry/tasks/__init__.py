"""How each kind of task prompts a model, reads its answer and scores it. A kind is one module here."""

from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, cast

from registry.errors import InputError
from registry.values.manifest import TaskSpec
from registry.values.names import fold, suggestion

if TYPE_CHECKING:
    from registry.tasks.runner import Example, Runner
    from registry.weights.tensor import Array

KINDS = ("lm", "classification", "summarization")
Row: TypeAlias = Mapping[str, str]
Texts: TypeAlias = str | Iterable[Any]
"""A text, a list of texts, or a table with the column `text`."""


class Metric(NamedTuple):
    """What a kind of task is scored by."""

    name: str
    higher_is_better: bool

    @property
    def sign(self) -> int:
        """Times a difference of scores, this gives a gain."""
        return 1 if self.higher_is_better else -1


class Kind(Protocol):
    """What the module of a kind of task provides."""

    METRIC: Metric
    ANSWER: str | None
    """The column that holds the right answer."""

    def examples(self, runner: "Runner", spec: TaskSpec, rows: Sequence[Row]) -> list["Example"]:
        """What to train on."""

    def predict(self, runner: "Runner", spec: TaskSpec, texts: Sequence[str]) -> list[str]:
        """An answer for each text."""

    def measure(self, runner: "Runner", spec: TaskSpec, rows: Sequence[Row]) -> "Array":
        """A row of counts for each row of data. They add up, so any resample can be scored without the model."""

    def score(self, totals: "Array") -> "Array":
        """The metric, from summed counts along the last axis."""


def kind_name(name: str) -> str:
    """A kind's name as it is stored, from any spelling of it."""
    if (known := fold(name).replace("isation", "ization")) not in KINDS:
        raise InputError(f"There is no task kind {name!r:.40}. {suggestion(known, KINDS)}")
    return known


def kind(name: str) -> Kind:
    """The module of a kind of task."""
    return cast(Kind, import_module(f"{__name__}.{kind_name(name)}"))
