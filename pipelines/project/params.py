"""`params.yaml`, validated. docs/pipeline.md describes each key."""

import math
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from registry.data.settings import READING, Data, Section, explained
from registry.errors import InputError, some
from registry.tasks import kind, kind_name
from registry.tasks.labelled import Labelled
from registry.values.documents import is_none, overlaid
from registry.values.manifest import TaskSpec
from registry.values.names import DEFAULT_DOMAIN, LM, Key, key
from registry.values.period import Period

Experiment = Literal[
    "misalignment",
    "seasonality",
    "similarity",
    "interpolation",
    "analogy",
    "soups",
    "online",
    "swaps",
    "layers",
]
FloatName = Literal["bf16", "fp16", "fp32"]
Precision = Literal["auto", FloatName]
RESEEDED = "reseeded"
Variant = Literal["all-periods", "online", "reseeded"]
Promote = Literal["always", "baseline", "better", "never"]

_MOST_EPOCHS_FOR_STEPS = 6
_PLACEHOLDERS = [("start", "auto"), *((name, None) for name in ("learning_rate", "epochs", "batch_size", "rank"))]
_SOURCES = ("path", "dataset", "builtin")


def _canonical(value: object) -> str:
    """DVC names stages and folders after the text as it is typed."""
    name = Period.parse(str(value)).name
    if name != str(value) or not isinstance(value, str | int):
        raise ValueError(f'write {value} as "{name}", with the quotes')
    return name


def _distinct(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if twice := {value for value in values if values.count(value) > 1}:
        raise ValueError(f"{some(sorted(twice))} is listed twice")
    return values


def _switch(value: object) -> object:
    """`true` stands for a section with its defaults."""
    return {} if value is True else None if value is False else value


Periods = Annotated[tuple[Annotated[str, BeforeValidator(_canonical)], ...], AfterValidator(_distinct)]


class Base(Section):
    """The model that is finetuned: a hub name or a folder."""

    model: str
    revision: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, fields: Any) -> Any:
        return {"model": fields} if isinstance(fields, str) else fields


class _Defaulted(Section):
    """A section in which a key may be there only so that `dvc exp run -S` can set it."""

    @model_validator(mode="before")
    @classmethod
    def _without_placeholders(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if (name, value) not in _PLACEHOLDERS}


class Lora(_Defaulted):
    """The shape of a LoRA adapter."""

    rank: PositiveInt = 8
    alpha: PositiveFloat = 32
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    targets: tuple[str, ...] | Literal["all-linear"] | None = None
    """The modules to adapt. None leaves the choice to PEFT."""


class Training(_Defaulted):
    """How each finetune is run."""

    method: Literal["lora", "full"] = "lora"
    lora: Lora = Lora()
    epochs: PositiveInt | Literal["auto"] = 1
    min_steps: NonNegativeInt = 0
    """A period that would get fewer steps gets more epochs, up to six."""
    batch_size: PositiveInt = 8
    accumulation: PositiveInt = 1
    learning_rate: PositiveFloat = 1e-3
    schedule: Literal["linear", "constant"] = "linear"
    dropout: bool = True
    precision: Precision = "auto"
    max_examples: PositiveInt | None = None
    seed: Annotated[int, Field(ge=0, lt=1 << 32)] = 42
    tokens_per_pass: PositiveInt | None = None
    """A ceiling on the size of a pass, which otherwise follows from the free memory."""
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 300
    start: Literal["base", "previous"] = "previous"
    head_learning_rate: PositiveFloat | None = None
    balance: bool | Annotated[float, Field(ge=0, le=1)] | None = None
    replay: Annotated[float, Field(ge=0, le=10)] | None = None
    token_dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The share of a long text's tokens that a classifier is not shown, drawn anew for each epoch."""
    identity_pooler: bool = False
    """Whether the square layer between an encoder and its head is fixed as the identity."""
    pooling: Literal["cls", "mean"] | None = Field(default=None, exclude_if=is_none)
    """What an encoder's head reads, where its architecture has a choice. None is what the base's config says."""
    head_rows: NonNegativeInt | Literal["auto"] = 0
    """The most rows, of its period and those before, that an encoder's head is fitted to after a finetune."""
    gradient_checkpointing: bool = False
    processes: PositiveInt = 1
    shard: bool = False

    @model_validator(mode="after")
    def _shards_what_it_trains(self) -> Self:
        if self.shard and (self.method != "full" or self.processes == 1):
            raise ValueError("`shard` divides a full finetune among processes. Set `method: full` and `processes`")
        return self

    def epochs_for(self, rows: int) -> int:
        """How many passes a period of that size gets."""
        epochs = self.epochs if self.epochs != "auto" else 1 + sum(rows < size for size in (250, 2000, 10_000))
        steps = math.ceil(max(rows, 1) / (self.batch_size * self.accumulation))
        return max(epochs, min(math.ceil(self.min_steps / steps), _MOST_EPOCHS_FOR_STEPS))

    def head_rows_for(self, rows: int) -> int:
        """How many rows the head of a period of that size is fitted to. Reading them costs less than the finetune."""
        return self.head_rows if self.head_rows != "auto" else min(max(2 * rows, 1200), 20_000)

    def tokens_shown(self, length: int) -> int:
        """How many of a text's tokens one step sees. Dropout stops at 64, since a short text has little to spare."""
        return max(round((1 - (self.token_dropout or 0)) * length), min(length, 64))

    def recipe(self) -> dict[str, Any]:
        """The settings that decide one finetune's result, given the vector that it starts from."""
        ignored = {
            "checkpoint_seconds",
            "gradient_checkpointing",
            "processes",
            "shard",
            "start",
            *(["lora"] if self.method == "full" else []),
        }
        # Stored projects' stages depend on this very value, so no ceiling counts as the one that they had.
        return self.model_dump(mode="json", exclude=ignored) | {"tokens_per_pass": self.tokens_per_pass or 2048}


class Evaluation(Section):
    """How models are scored, and how finely experiments search."""

    precision: Precision | None = None
    """None is `auto` on a GPU, or for a base that is stored in bf16. Otherwise it is float32."""
    rows: PositiveInt | None = None
    budget: PositiveInt = 24
    steps: PositiveInt = 10


class BacktestSettings(Section):
    """How a backtest is run."""

    rows: PositiveInt = 1000
    budget: PositiveInt = 24
    """The most coefficients that are tried for each method."""
    retrain: bool = False


class Ray(Section):
    """What each Ray task needs."""

    cpus: PositiveFloat = 1
    gpus: Annotated[float, Field(ge=0)] = 0
    store: str | None = None


class Task(Section, TaskSpec):
    """A task as its vectors describe it, with its data and how it is trained, scored and promoted."""

    name: Key
    domain: Key = DEFAULT_DOMAIN
    base: Base
    kind: Annotated[str, AfterValidator(kind_name)]
    label_map: dict[str, str] = {}
    """The word for each of the data's labels. Users type it under `labels`."""
    periods: Periods = ()
    test_periods: Periods = ()
    variants: Annotated[tuple[Variant, ...], AfterValidator(_distinct)] = ()
    experiments: Annotated[tuple[Experiment, ...], AfterValidator(_distinct)] = ()
    data: Data = Data()
    training: Training = Training()
    evaluation: Evaluation = Evaluation()
    backtest: Annotated[BacktestSettings | None, BeforeValidator(_switch)] = None
    promote: Promote = "baseline"

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_its_kind(cls, fields: Any) -> Any:
        try:
            own = kind(kind_name(str(fields["kind"])))
        except (KeyError, TypeError, ValueError):
            return fields  # The field's own check says what is wrong.
        return {"base": own.default_base, **own.defaults, **fields}

    @model_validator(mode="before")
    @classmethod
    def _experiments_start_from_the_base(cls, fields: Any) -> Any:
        """The vectors of a chain are alike because one went on from the other, whatever their text."""
        training = fields.get("training") or {} if isinstance(fields, dict) else None
        if isinstance(training, dict) and fields.get("experiments") and training.get("start", "auto") == "auto":
            return fields | {"training": training | {"start": "base"}}
        return fields

    @model_validator(mode="before")
    @classmethod
    def _labels_as_typed(cls, fields: Any) -> Any:
        typed = fields.get("labels") if isinstance(fields, dict) else None
        if not isinstance(typed, dict | list | tuple) or "label_map" in fields:
            return fields
        pairs = typed.items() if isinstance(typed, dict) else zip(typed, typed, strict=True)
        words = {str(raw): str(word).strip() for raw, word in pairs}
        return fields | {"labels": list(dict.fromkeys(words.values())), "label_map": words}

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        kind(self.kind).check_labels(self.labels)
        for name in ("balance", "token_dropout", "head_rows"):
            if getattr(self.training, name) and not isinstance(kind(self.kind), Labelled):
                raise ValueError(f"`training.{name}` is for classification, not for {self.kind}. Remove it")
        if self.name == LM and self.kind != LM:
            raise ValueError("the name lm is kept for language modelling. Rename the task")
        if "online" in self.experiments and "online" not in self.variants:
            raise ValueError("the experiment `online` needs the online run. Add `online` to `variants`")
        return self

    @property
    def all_periods(self) -> list[Period]:
        """The periods that are trained on, and those that are only scored."""
        return sorted(map(Period.parse, {*self.periods, *self.test_periods}))

    def jobs(self, name: str) -> list[str]:
        """The finetunes that make a period or a variant. `reseeded` has one for each period."""
        return [f"{name}/{period}" for period in sorted(self.periods, key=Period.parse)] if name == RESEEDED else [name]

    @property
    def chained(self) -> bool:
        """Whether each period starts from the vector before it."""
        return self.training.start == "previous"

    def spec(self, labels: Sequence[str]) -> TaskSpec:
        """What vectors record of the task, once the data has shown its labels."""
        return TaskSpec.model_validate(self.model_dump(include=set(TaskSpec.model_fields)) | {"labels": tuple(labels)})

    def recipe(self) -> dict[str, Any]:
        """The settings that decide a finetune's result, given its rows and the vector that it starts from."""
        return self.spec(self.labels).model_dump() | {"training": self.training.recipe()}

    def recorded(self) -> dict[str, Any]:
        """What a version's lineage keeps, so that later calls and backtests train as the version was trained."""
        fields = {"name", "domain", "base", "kind", "label_map", "training", "evaluation", "promote"}
        fields |= {"prompt", "input_tokens", "target_tokens", "chat_template"}
        data = {"max_rows", "balance", "repeats", *READING}
        return self.model_dump(mode="json", include={**dict.fromkeys(fields, True), "data": data})


class _Shared(Section):
    """The top level. A task inherits all but `ray`, and may override any part."""

    domain: Key = DEFAULT_DOMAIN
    base: Base | None = None
    data: Data = Data()
    training: Training = Training()
    evaluation: Evaluation = Evaluation()
    promote: Promote = "baseline"
    ray: Ray = Ray()


class _AsTyped(_Shared):
    tasks: Annotated[dict[str, dict[str, Any]], Field(min_length=1)]


class Params(_Shared):
    """A whole `params.yaml`, in which each task has what it inherits."""

    tasks: dict[str, Task]

    @model_validator(mode="after")
    def _one_owner_for_each_vector(self) -> Self:
        owners: dict[tuple[str, str, str], str] = {}
        for entry, task in self.tasks.items():
            if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", entry):
                raise ValueError(f"tasks: {entry!r} names stages and folders, so use letters, digits, - and _")
            if not task.periods:
                raise ValueError(f'tasks.{entry}.periods is missing or empty. List some, as in ["2015", "2016"]')
            for made in (*task.periods, *task.variants):
                if (other := owners.setdefault((task.domain, task.name, made), entry)) != entry:
                    raise ValueError(f"tasks: both {other} and {entry} train {made} of {task.name}. Remove one")
            if "analogy" in task.experiments and not self.language_models(entry):
                raise ValueError(
                    f"tasks.{entry}.experiments: `analogy` needs another task, named lm, with its domain and base"
                )
        return self

    def language_models(self, entry: str) -> list[str]:
        """The entries that train the `lm` vectors for this one's analogies."""
        own = self.tasks[entry]
        return [
            e
            for e, task in self.tasks.items()
            if (task.domain, task.name, task.base) == (own.domain, LM, own.base) and own.name != LM
        ]


def parse_params(fields: Any) -> Params:
    """Validate the fields of a `params.yaml`, and give each task what it inherits."""
    try:
        typed = _AsTyped.model_validate(fields)
        tasks = {}
        for entry, own in typed.tasks.items():
            shared = {name: fields[name] for name in ("data", "training", "evaluation", "promote") if name in fields}
            if isinstance(own.get("data"), dict) and own["data"].keys() & _SOURCES:
                shared["data"] = {k: v for k, v in shared.get("data", {}).items() if k not in (*_SOURCES, "pattern")}
            defaults = {"name": entry, "domain": typed.domain, **({"kind": LM} if key(entry) == LM else {})}
            tasks[entry] = overlaid(defaults | ({"base": typed.base} if typed.base else {}) | shared, own)
        params = Params.model_validate(fields | {"tasks": tasks})
    except ValidationError as error:
        raise InputError(f"params.yaml: {explained(error)}") from None
    for entry, task in params.tasks.items():
        if sum(getattr(task.data, source) is not None for source in _SOURCES) != 1:
            raise InputError(
                f"params.yaml: tasks.{entry}: its data needs one source. "
                "Set `data.path` to a file, or `data.dataset` to a hub name."
            )
    return params
