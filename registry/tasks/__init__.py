"""The kinds of task. Each is one module here, and other code asks a kind what it needs, never what it is called."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from itertools import islice
from typing import TYPE_CHECKING, Any

from registry.data.tables.cells import column_key
from registry.data.tables.conversations import wanted_columns
from registry.data.tables.fields import names_of
from registry.errors import InputError, some
from registry.tasks.prompted import AS_THE_TOKENIZER_SAYS
from registry.values.manifest import TaskSpec
from registry.values.names import fold, suggestion

if TYPE_CHECKING:
    from registry.data.sources import Source
    from registry.tasks.base import Kind

KINDS = ("multilabel", "classification", "summarization", "chat", "lm")
"""The kinds that can be trained. Where the user names none, the first that suits the data is taken."""
_ALL_KINDS = (*KINDS, "regression")


def kind_name(name: str) -> str:
    """A kind's name as it is stored, from any spelling of it."""
    if (known := fold(name).replace("isation", "ization")) not in KINDS:
        raise InputError(f"There is no task kind {name!r:.40}. {suggestion(known, KINDS)}")
    return known


@cache
def kind(name: str) -> "Kind":
    """The kind of that name."""
    found: Kind = import_module(f"{__name__}.{name if name in _ALL_KINDS else kind_name(name)}").KIND
    return found


def kind_for(source: "Source") -> "Kind":
    """The kind of task that the first rows of some data suggest."""
    from registry.data.reader import Reader

    if found := own_form_of(source):
        return found
    batches = list(islice(Reader(source).batches(), 2))
    cells = {role: [c for batch in batches for c in batch.rows.cells.get(role, ())] for role in ("label", "summary")}
    found = next(found for found in map(kind, KINDS) if found.suits(cells))
    if not found.answer:
        _check_is_plain_text(source, _column_names(source))
    return found


def own_form_of(source: "Source") -> "Kind | None":
    """The kind of task that alone reads a table of this form, if there is one."""
    names = _column_names(source)
    columns = source.data.columns.model_dump()
    return next((found for found in map(kind, KINDS) if found.cleaner.recognises(names, columns)), None)


def _column_names(source: "Source") -> list[str]:
    from registry.data.sources import parts

    wanted = wanted_columns(source.data.columns.text)
    batches = (batch for part in parts(source, wanted, dated=False) for batch in part.batches)
    return next((list(batch.names()) for batch in batches), [])


def _check_is_plain_text(source: "Source", names: Sequence[str]) -> None:
    """Refuse to take a table for plain text if a column of answers may only have another name."""
    columns = source.data.columns
    for role in columns.model_fields_set & {"label", "summary"}:
        if getattr(columns, role) != role:
            raise InputError(f"No row has a {role} in {getattr(columns, role)!r}. The columns are: {some(names, 20)}.")
    read = {column_key(name.partition(".")[0]) for name in (columns.date, columns.id or "id", *names_of(columns.text))}
    if others := [name for name in names if column_key(name) not in read]:
        raise InputError(
            f"No column `label` or `summary` has answers. If one of {some(others, 12)} holds them, name it with "
            "--label or --summary, or with columns={'label': ...}. For a language model, choose the kind `lm`."
        )


def task_of(config: Mapping[str, Any], recorded: TaskSpec | None) -> TaskSpec:
    """A model's task, from its config and what its vector records. A classification head speaks for itself."""
    if not any(str(name).endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
        if recorded is None:
            raise InputError(
                "The vector does not say what kind of task it is. Add it again with --kind, and --prompt and --labels."
            )
        return recorded
    numbered = config.get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}
    labels = tuple(str(numbered[number]) for number in sorted(numbered, key=int))
    if recorded and recorded.labels and {*map(str.lower, labels)} != {*map(str.lower, recorded.labels)}:
        if len(recorded.labels) != len(labels):
            raise InputError(f"The vector records {len(recorded.labels)} labels, but its head has {len(labels)}.")
        labels = recorded.labels
    problem = config.get("problem_type") or ("regression" if len(labels) == 1 else "single_label_classification")
    name = next(name for name in _ALL_KINDS if kind(name).problem_type == problem)
    return (recorded or TaskSpec(kind=name, input_tokens=AS_THE_TOKENIZER_SAYS)).model_copy(
        update={"kind": name, "labels": labels}
    )
