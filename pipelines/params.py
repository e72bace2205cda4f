"""`params.yaml`, validated. docs/pipeline.md describes each key."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from registry.errors import InputError, some
from registry.manifest import TaskSpec
from registry.names import DEFAULT_DOMAIN, LM, Key, key, suggestion
from registry.period import Period
from registry.tasks import kind_name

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
Precision = Literal["auto", "bf16", "fp32"]
Variant = Literal["all-periods", "online"]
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


def _label_map(value: object) -> object:
    pairs = {label: label for label in map(str, value)} if isinstance(value, list) else value
    return {str(raw): str(word).strip() for raw, word in pairs.items()} if isinstance(pairs, dict) else pairs


Periods = Annotated[tuple[Annotated[str, BeforeValidator(_canonical)], ...], AfterValidator(_distinct)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, fields: Any) -> Any:
        for name in fields if isinstance(fields, dict) else ():
            if name not in cls.model_fields:
                raise ValueError(f"there is no key {name!r}. {suggestion(str(name), cls.model_fields)}")
        return fields


class Base(Section):
    model: str
    revision: str | None = None


class Columns(Section):
    date: str = "date"
    text: str = "text"
    label: str = "label"
    summary: str = "summary"


class MaxRows(Section):
    train: PositiveInt | None = None
    validation: PositiveInt | None = None
    test: PositiveInt | None = None


class Data(Section):
    path: str | None = None
    dataset: str | None = None
    builtin: Literal["cve"] | None = None
    pattern: str | None = None
    config: str | None = None
    revision: str | None = None
    obtain: str | None = None
    columns: Columns = Columns()
    date_format: str | None = None
    encoding: str = "utf-8-sig"
    label_pattern: re.Pattern[str] | None = None
    max_rows: MaxRows = MaxRows()
    balance: bool = False

    @property
    def origin(self) -> str:
        return str(self.path or self.dataset or self.builtin)


class Lora(Section):
    rank: PositiveInt = 8
    alpha: PositiveFloat = 32
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    targets: tuple[str, ...] | None = None


class Training(Section):
    method: Literal["lora", "full"] = "lora"
    lora: Lora = Lora()
    epochs: PositiveInt = 1
    batch_size: PositiveInt = 2
    accumulation: PositiveInt = 8
    learning_rate: PositiveFloat = 8e-4
    schedule: Literal["linear", "constant"] = "linear"
    dropout: bool = True
    precision: Precision = "auto"
    max_examples: PositiveInt | None = None
    seed: Annotated[int, Field(ge=0, lt=1 << 32)] = 42
    tokens_per_pass: PositiveInt = 2048
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 300

    def recipe(self) -> dict[str, Any]:
        """What decides the result."""
        ignored = {"checkpoint_seconds", *(["lora"] if self.method == "full" else [])}
        return self.model_dump(mode="json", exclude=ignored)


class Evaluation(Section):
    precision: Precision = "fp32"
    rows: PositiveInt | None = None
    budget: PositiveInt = 24
    steps: PositiveInt = 10


class Ray(Section):
    cpus: PositiveFloat = 1
    gpus: Annotated[float, Field(ge=0)] = 0
    store: str | None = None


class Task(Section):
    name: Key
    domain: Key
    kind: Annotated[str, AfterValidator(kind_name)]
    prompt: str = ""
    labels: Annotated[dict[str, str], BeforeValidator(_label_map)] = {}
    input_tokens: Annotated[int, Field(ge=2, le=1 << 20)] = 128
    target_tokens: Annotated[int, Field(ge=1, le=1 << 20)] = 64
    periods: Annotated[Periods, Field(min_length=1)]
    test_periods: Periods = ()
    variants: Annotated[tuple[Variant, ...], AfterValidator(_distinct)] = ()
    experiments: Annotated[tuple[Experiment, ...], AfterValidator(_distinct)] = ()
    data: Data = Data()
    training: Training = Training()
    evaluation: Evaluation = Evaluation()

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        words = list(dict.fromkeys(self.labels.values()))
        if sum(getattr(self.data, source) is not None for source in _SOURCES) != 1:
            raise ValueError("its data needs one source. Set `data.path` to a file, or `data.dataset` to a hub name")
        if self.labels and self.kind != "classification":
            raise ValueError(f"`labels` are for classification, not for {self.kind}. Remove them")
        if len(words) == 1 or "" in words or len({word.lower() for word in words}) < len(words):
            raise ValueError("`labels` needs two or more different words")
        if self.name == LM and self.kind != LM:
            raise ValueError("the name lm is kept for language modelling. Rename the task")
        if "online" in self.experiments and "online" not in self.variants:
            raise ValueError("the experiment `online` needs the online run. Add `online` to `variants`")
        return self

    @property
    def all_periods(self) -> list[Period]:
        return sorted(map(Period.parse, {*self.periods, *self.test_periods}))

    def spec(self, labels: list[str]) -> TaskSpec:
        return TaskSpec(labels=tuple(labels), **self.model_dump(include=set(TaskSpec.model_fields) - {"labels"}))


class _Shared(Section):
    """The top level. A task inherits `domain`, `data`, `training` and `evaluation`, and may override any part."""

    domain: Key = DEFAULT_DOMAIN
    base: Base
    data: Data = Data()
    training: Training = Training()
    evaluation: Evaluation = Evaluation()
    ray: Ray = Ray()


class _AsTyped(_Shared):
    tasks: Annotated[dict[str, dict[str, Any]], Field(min_length=1)]


class Params(_Shared):
    tasks: dict[str, Task]

    @model_validator(mode="after")
    def _one_owner_for_each_vector(self) -> Self:
        owners: dict[tuple[str, str, str], str] = {}
        for entry, task in self.tasks.items():
            if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", entry):
                raise ValueError(f"tasks: {entry!r} names stages and folders, so use letters, digits, - and _")
            for made in (*task.periods, *task.variants):
                if (other := owners.setdefault((task.domain, task.name, made), entry)) != entry:
                    raise ValueError(f"tasks: both {other} and {entry} train {made} of {task.name}. Remove one")
            if "analogy" in task.experiments and not self.language_models(entry):
                raise ValueError(f"tasks.{entry}.experiments: `analogy` needs another task, named lm, in its domain")
        return self

    def language_models(self, entry: str) -> list[str]:
        """The entries that train the `lm` vectors for this one's analogies."""
        own = self.tasks[entry]
        return [
            e
            for e, task in self.tasks.items()
            if (task.domain, task.name) == (own.domain, LM) != (own.domain, own.name)
        ]


def read_yaml(path: Path) -> Any:
    """As DVC reads it: YAML 1.2, where `no` is a word and a repeated key is an error."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    if not path.is_file():
        raise InputError(f"There is no {path}. Run this in a project's folder, or make one with `tvec init`.")
    try:
        return YAML(typ="safe", pure=True).load(path)
    except (YAMLError, ValueError, RecursionError) as error:
        line = getattr(getattr(error, "problem_mark", None), "line", None)
        where = "" if line is None else f" at line {line + 1}"
        raise InputError(f"{path} is not valid YAML{where}: {getattr(error, 'problem', error)}.") from None


def parse_params(fields: Any) -> Params:
    try:
        typed = _AsTyped.model_validate(fields)
        tasks = {}
        for entry, own in typed.tasks.items():
            shared = {name: fields[name] for name in ("data", "training", "evaluation") if name in fields}
            if isinstance(own.get("data"), dict) and own["data"].keys() & _SOURCES:
                shared["data"] = {k: v for k, v in shared.get("data", {}).items() if k not in (*_SOURCES, "pattern")}
            defaults = {"name": entry, "domain": typed.domain, **({"kind": LM} if key(entry) == LM else {})}
            tasks[entry] = _overlaid(defaults | shared, own)
        return Params.model_validate(fields | {"tasks": tasks})
    except ValidationError as error:
        raise InputError(f"params.yaml: {_explained(error)}") from None


def _overlaid(under: Any, over: Any) -> Any:
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {name: _overlaid(under.get(name), value) for name, value in over.items()}


def _explained(error: ValidationError) -> str:
    problem = error.errors()[0]
    where = ".".join(part for part in problem["loc"] if isinstance(part, str))
    if problem["type"] == "missing":
        return f"{where} is missing. Add it."
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] != "value_error":
        remedies = {
            "tuple_type": 'Write a list, as in ["2015", "2016"]',
            "too_short": "List at least one",
            "model_type": "Write keys and values under it",
            "dict_type": "Write keys and values under it",
        }
        message = f"{problem['input']!r:.80} will not do. {remedies.get(problem['type'], message)}"
    return f"{where}: " * bool(where) + message + "." * (message[-1] not in ".?")
