"""A loaded model with its task: the one place where predictions and scores are made."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from registry.errors import InputError, some
from registry.tables.cells import ABSENT, cell_in
from registry.tables.conversations import question_in
from registry.tables.fields import Several, names_of, text_in
from registry.tables.memory import batches_of
from registry.tasks import AS_THE_TOKENIZER_SAYS, kind, task_of
from registry.tasks.labelled import Labelled
from registry.values.documents import parse_json
from registry.values.manifest import TaskSpec
from registry.weights.architecture import quietly
from registry.weights.reader import StoredModel
from registry.weights.tensor import Array

if TYPE_CHECKING:
    from registry.tasks.base import Kind, Row
    from registry.tasks.runner import Runner
    from registry.tasks.template import ChatTemplate

Texts: TypeAlias = str | Iterable[Any]
"""A text, a list of texts, or a table with the column `text`. For a chat model, also a list of conversations."""


class TaskModel(NamedTuple):
    """A model that is ready to answer. The labels of its `spec` are in the order of its outputs."""

    runner: "Runner"
    spec: TaskSpec

    @staticmethod
    def of(model: Any, tokenizer: Any, recorded: TaskSpec | None) -> "TaskModel":
        """From transformers' objects, and the task that their vector records."""
        from registry.tasks.runner import Runner

        head = {name: getattr(model.config, name, None) for name in ("id2label", "problem_type")}
        return TaskModel(Runner(model, tokenizer), task_of(head | {"architectures": [type(model).__name__]}, recorded))

    @property
    def kind(self) -> "Kind":
        """Its kind of task."""
        return kind(self.spec.kind)

    @property
    def most_tokens(self) -> int:
        """How much of a text it reads."""
        most = self.spec.input_tokens
        most = min(most, self.runner.tokenizer.model_max_length) if most == AS_THE_TOKENIZER_SAYS else most
        return min(most, self.runner.head_tokens or most)

    @property
    def template(self) -> "ChatTemplate | None":
        """The tokenizer's chat template, if it has one and the task uses it."""
        runner = self.runner
        if not (self.spec.chat_template and runner.tokenizer.chat_template and runner.is_decoder):
            return None
        from registry.tasks.template import ChatTemplate

        return ChatTemplate(runner.tokenizer, self.spec.prompt)

    def sources(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text as the model reads it: prompted, cut and tokenised."""
        if template := self.template:
            return [template.source([{"role": "user", "content": text}], self.most_tokens) for text in texts]
        return self.runner.sources(self.spec.prompt, texts, self.most_tokens)

    def targets(self, answers: Sequence[str], most: int | None = None) -> list[list[int]]:
        """Each answer as the tokens to give, up to the one that ends it."""
        if template := self.template:
            return [template.target(answer)[:most] for answer in answers]
        return self.runner.targets(self.spec.prompt, answers, most)

    @property
    def end_tokens(self) -> set[int]:
        """The tokens at which an answer stops. A finetune's own may be in its tokenizer or its template alone."""
        usual = self.runner.model.generation_config.eos_token_id
        ends = {*(usual if isinstance(usual, list) else [usual]), self.runner.tokenizer.eos_token_id}
        if template := self.template:
            ends.add(template.end_token)
        return ends - {None}

    def generate(self, sources: Sequence[list[int]]) -> list[str]:
        """A greedy answer to each source."""
        self.runner.check_generative()
        return self.runner.generate(sources, self.spec.target_tokens, self.end_tokens)

    def predict(self, texts: Texts) -> list[Any]:
        """An answer for each text."""
        with inferring():
            return self.kind.predict(self, (conversations_in if self.kind.converses else texts_in)(texts))

    def predict_proba(self, texts: Texts) -> list[dict[str, float]]:
        """Each label's probability, for each text."""
        with inferring():
            rows = self.kind.probabilities_for(self, texts_in(texts)).tolist()
        return [dict(zip(self.spec.labels, row, strict=True)) for row in rows]

    def logits(self, texts: Texts) -> Array:
        """A classifier's logits, with a row for each text."""
        assert isinstance(self.kind, Labelled)
        with inferring():
            return self.kind.logits(self, texts_in(texts))

    def measure(self, rows: Sequence["Row"]) -> dict[str, Array]:
        """The `counts` of each row, and a head's `logits`."""
        with inferring():
            return self.kind.measure(self, rows)


def spec_of(vector: StoredModel) -> TaskSpec:
    """The task of a stored vector, without loading it."""
    config = parse_json(vector.file("config.json"), "The config") if "config.json" in vector.manifest.files else {}
    return task_of(config, vector.manifest.task)


@contextmanager
def inferring() -> Iterator[None]:
    """A context without gradients, and without transformers' advice."""
    import torch

    with torch.no_grad(), quietly():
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
    """The same for a chat model, which also takes lists of messages, and rows in any of the forms that it trains on."""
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
