"""JSON documents. They may come from anywhere, so each has a size limit and a format version."""

import hashlib
import json
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from registry.errors import DamagedError, InputError

MIB = 1 << 20
RECORD_LIMIT = 256 * MIB
"""The size limit for the documents that grow with a period's rows."""


class Value(BaseModel):
    """A value that is immutable, and validated on construction."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Document(Value):
    """A value that is stored as JSON, with its format's number."""

    limit: ClassVar[int] = 16 * MIB
    newest_format: ClassVar[int] = 1
    """A document that an earlier release would misread has a higher number, so that it asks for an upgrade."""
    format: Literal[1] = 1

    @classmethod
    def parse(cls, data: bytes, origin: object) -> Self:
        """Read a document from stored bytes. `origin` names them in messages."""
        return cls._from_fields(parse_json(data, origin, cls.limit), origin)

    def to_bytes(self) -> bytes:
        """The document as canonical JSON."""
        return canonical(self.model_dump(mode="json"))

    def sealed(self) -> bytes:
        """The document's bytes with a checksum, for one that is not named by its own hash."""
        fields = self.model_dump(mode="json")
        return canonical({**fields, "checksum": digest(fields)})

    @classmethod
    def unseal(cls, data: bytes, origin: object, remedy: str) -> Self:
        """Read a document from the bytes that `sealed` gave. `remedy` says what to do if they are damaged."""
        try:
            fields = parse_json(data, origin, cls.limit)
        except InputError as error:
            raise DamagedError(f"{str(error).rstrip('.')}. {remedy}") from None
        if fields.pop("checksum", None) != digest(fields):
            raise DamagedError(cls._too_new(fields, origin) or f"{origin} does not match its checksum. {remedy}")
        return cls._from_fields(fields, origin)

    @classmethod
    def _too_new(cls, fields: dict[str, Any], origin: object) -> str | None:
        version = fields.get("format")
        if type(version) is not int or version <= cls.newest_format:
            return None
        return (
            f"{origin} has format {version}, and this release reads format {cls.newest_format}. Upgrade time-vectors."
        )

    @classmethod
    def _from_fields(cls, fields: dict[str, Any], origin: object) -> Self:
        if message := cls._too_new(fields, origin):
            raise InputError(message)
        try:
            return cls.model_validate({"format": None, **fields})
        except ValidationError as error:
            if fields.get("format") == cls.newest_format > 1 and error.errors()[0]["type"] == "extra_forbidden":
                raise InputError(
                    f"{origin} has format {cls.newest_format}, with parts that this release lacks. "
                    f"Upgrade time-vectors."
                ) from None
            raise InputError(f"{origin} is not a valid {cls.__name__.lower()}: {first_problem(error)}") from None


def parse_json(data: bytes, origin: object, limit: int = Document.limit) -> dict[str, Any]:
    """The JSON object in some bytes."""
    if len(data) > limit:
        raise InputError(f"{origin} is larger than the limit of {limit // MIB} MiB.")
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InputError(f"{origin} does not hold a JSON object.")
    return fields


def first_problem(error: ValidationError) -> str:
    """The first thing that pydantic found wrong, in one line."""
    problem = error.errors()[0]
    message = problem["msg"].removeprefix("Value error, ")
    where = ".".join(map(str, problem["loc"]))
    return f"{where:.200}: {message}" if where else message


def canonical(value: object) -> bytes:
    """JSON that is the same for equal values."""
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def digest(value: object) -> str:
    """SHA-256 of a JSON value."""
    return hashlib.sha256(canonical(value)).hexdigest()


def overlaid(under: Any, over: Any) -> Any:
    """Nested settings, with those of `over` in the place of those of `under`."""
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {name: overlaid(under.get(name), value) for name, value in over.items()}


def is_none(value: object) -> bool:
    """Whether a field is None. Fields that a later release added are then left out, so that no hash changes."""
    return value is None
