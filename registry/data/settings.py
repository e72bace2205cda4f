"""Where data is and how to read it: the `data` section of `params.yaml`."""

import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from registry.data.tables.memory import IN_MEMORY
from registry.errors import InputError
from registry.values.names import suggestion

READING = ("columns", "date_format", "encoding", "label_pattern")
"""The keys of `data` that say how a table is read."""
Names = Annotated[tuple[str, ...], Field(min_length=1)]


class Section(BaseModel):
    """A part of `params.yaml`. It refuses a key that it does not know."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, fields: Any) -> Any:
        for name in fields if isinstance(fields, dict) else ():
            if name not in cls.model_fields:
                raise ValueError(f"there is no key {name!r}. {suggestion(str(name), cls.model_fields)}")
        return fields


class Columns(Section):
    """The data's name for each field. Several columns of text are joined; several of labels are one for each."""

    date: str = "date"
    text: str | Names = "text"
    label: str | Names = "label"
    summary: str = "summary"
    id: str | None = None
    """What a row is known by. Without it, that is its period and its text."""


class MaxRows(Section):
    """The most rows that a period keeps of each split. None keeps all."""

    train: PositiveInt | None = None
    validation: PositiveInt | None = None
    test: PositiveInt | None = None


class Data(Section):
    """Where rows come from, and how they are read."""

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
    repeats: Literal["drop", "keep", "correct"] = "correct"

    @property
    def least_rows(self) -> int:
        """How many rows have to be new or changed for a period to be trained."""
        return min(20, self.max_rows.train or 20)

    @property
    def origin(self) -> str:
        """What messages call the data."""
        return str(self.path or self.dataset or self.builtin or IN_MEMORY)


Settings = TypeVar("Settings", bound=Section)


def valid(model: type[Settings], fields: object) -> Settings:
    """Settings from what a user gave, or an error that names the first mistake."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise InputError(explained(error)) from None


def explained(error: ValidationError) -> str:
    """The first mistake in some settings, with its key and its remedy."""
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
    if message[-1] not in ".?":
        message += "."
    return f"{where}: {message}" if where else message
