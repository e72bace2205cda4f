"""Where data is and how to read it: the `data` section of `params.yaml`."""

import re
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from registry.tables.memory import IN_MEMORY
from registry.values.names import suggestion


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
    """The data's name for each field."""

    date: str = "date"
    text: str = "text"
    label: str = "label"
    summary: str = "summary"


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
    repeats: Literal["drop", "keep"] = Field(default="drop", exclude_if=lambda value: value == "drop")

    @property
    def origin(self) -> str:
        """What messages call it."""
        return str(self.path or self.dataset or self.builtin or IN_MEMORY)
