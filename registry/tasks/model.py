"""A loaded model with its task: the one place where predictions and scores are made."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import date
from typing import TYPE_CHECKING, Any, TypeAlias

from registry.data.tables.cells import ABSENT, cell_in
from registry.data.tables.conversations import question_in
from registry.data.tables.fields import Several, names_of, text_in
from registry.data.tables.memory import batches_of
from registry.errors import InputError, some
from registry.tasks import kind, task_of
from registry.tasks.base import Kind, Row
from registry.tasks.labelled import Labelled
from registry.tasks.prompted import PromptedModel
from registry.values.documents import parse_json
from registry.values.manifest import TaskSpec
from registry.weights.architecture import quietly
from registry.weights.reader import StoredModel
from registry.weights.tensor import Array

if TYPE_CHECKING:
    from registry.tasks.encoded import Encoded

Texts: TypeAlias = str | Iterable[Any]
"""A text, a list of texts, or a table with the column `text`. For a chat model, also a list of conversations."""


class TaskModel(PromptedModel):
    """A model that is ready to answer as its kind of task says."""

    @staticmethod
    def of(model: Any, tokenizer: Any, recorded: TaskSpec | None) -> "TaskModel":
        """A model from transformers' objects, and the task that their vector records."""
        from registry.tasks.runner import Runner

        head = {name: getattr(model.config, name, None) for name in ("id2label", "problem_type")}
        return TaskModel(Runner(model, tokenizer), task_of(head | {"architectures": [type(model).__name__]}, recorded))

    @property
    def kind(self) -> Kind:
        """The model's kind of task."""
        return kind(self.spec.kind)

    def predict(self, texts: Texts, days: Iterable[date] = ()) -> list[Any]:
        """An answer for each text. `days` are those that they are asked on."""
        asked = (conversations_in if self.kind.converses else texts_in)(texts)
        with inferring():
            return self.kind.predict(self, list(map(self.kind.asked_on, asked, days)) or asked)

    def predict_proba(self, texts: Texts) -> list[dict[str, float]]:
        """Each label's probability, for each text."""
        with inferring():
            rows = self.kind.probabilities_for(self, texts_in(texts)).tolist()
        return [dict(zip(self.spec.labels, row, strict=True)) for row in rows]

    def logits(self, texts: Texts, encoded: "Encoded | None" = None) -> Array:
        """A classifier's logits, with a row for each text. `encoded` has their tokens, if those were made before."""
        assert isinstance(self.kind, Labelled)
        with inferring():
            return self.kind.logits(self, encoded or self.encoded(texts_in(texts)))

    def measure(self, rows: Sequence[Row], encoded: "Encoded | None" = None) -> dict[str, Array]:
        """The `counts` of each row, and a head's `logits`. `encoded` has their tokens, if those were made before."""
        with inferring():
            return self.kind.measure(self, rows, encoded or self.kind.encoded(self, rows))


def spec_of(vector: StoredModel) -> TaskSpec:
    """The task of a stored vector, without loading it."""
    config = parse_json(vector.file("config.json"), "The config") if "config.json" in vector.manifest.files else {}
    return task_of(config, vector.manifest.task)


@contextmanager
def inferring() -> Iterator[None]:
    """A context without gradients, transformers' advice, or cuDNN's attention."""
    import torch

    from registry.tasks.attention import without_cudnn_attention

    with torch.no_grad(), quietly(), without_cudnn_attention():
        yield


def texts_in(given: Texts, columns: str | Sequence[str] = "text") -> list[str]:
    """The texts of a string, of a list, or of a table with these columns. `text` stands for a lone one."""
    names = names_of(columns)
    source: Any = [given] if isinstance(given, str) else given
    present = getattr(source, "column_names", None) or getattr(source, "columns", None)
    if present is None and isinstance(source, Mapping):
        present = source
    if present is None:
        rows = _listed(source)
    else:
        cells = zip(*(_listed(source[name]) for name in present), strict=True)
        rows = [dict(zip(map(str, present), row, strict=True)) for row in cells]
    texts = [_text_of(row, names) if isinstance(row, Mapping) else row for row in rows]
    for number, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(f"Text {number} is {text!r:.40}, not a string.")
    return texts


def conversations_in(given: Texts, columns: str | Sequence[str] = "text") -> list[str]:
    """The questions for a chat model, from texts, lists of messages, or rows in any form that it trains on."""
    if isinstance(given, str | Mapping):
        items: list[Any] = [given]
    elif hasattr(given, "columns") or hasattr(given, "column_names"):
        items = [record.cells for batch in batches_of(given) for record in batch.records()]
    else:
        items = list(given)
    if items and all(isinstance(item, Mapping) and "role" in item for item in items):
        items = [items]
    questions = []
    for number, item in enumerate(items):
        try:
            questions.append(question_in(item, columns) if isinstance(item, Mapping) else question_in({"text": item}))
        except InputError as error:
            raise InputError(f"Conversation {number} has {error}.") from None
    return questions


def _listed(column: Any) -> list[Any]:
    if isinstance(column, str) or not isinstance(column, Iterable):
        return [column]
    return list(column.to_pylist() if hasattr(column, "to_pylist") else column)


def _text_of(row: Mapping[str, Any], names: Sequence[str]) -> Any:
    cells = dict(row)
    parts = Several((name, cell_in(cells, name)) for name in names)
    if len(names) > 1 and not any(part is ABSENT for part in parts.values()):
        return text_in(parts)
    if len(names) == 1:
        options = (parts[names[0]], cell_in(cells, "text"), *(cells.values() if len(cells) == 1 else ()))
        if (text := next((option for option in options if option is not ABSENT), ABSENT)) is not ABSENT:
            return text
    raise InputError(f"The table has the columns {some(cells, 20)}, and the model reads {some(names)}.")
