"""The body of a request for a completion. A parameter that is not listed here cannot be honoured, and is refused."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from registry.errors import InputError, gist
from registry.tables.conversations import Message, turns_in

Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1)]
Alternatives = Annotated[int, Field(ge=0, le=20)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        """A parameter that is null counts as left out."""
        return (
            {name: value for name, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )


class StreamOptions(_Strict):
    """What a stream carries beside its text."""

    include_usage: bool = False


class Sampling(_Strict):
    """How each token is drawn. The defaults are OpenAI's, whatever the model's own config or an engine has."""

    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: Annotated[int, Field(ge=0, lt=1 << 63)] | None = None


class CompletionRequest(Sampling):
    """What both routes take."""

    model: str
    """`TASK` or `TASK@DATE`."""
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Literal[1] = 1
    user: str = ""

    @classmethod
    def read(cls, body: bytes) -> Self:
        """Read a request from JSON."""
        try:
            return cls.model_validate(json.loads(body))
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0]) if problem["loc"] else "The request"
            reason = "this server cannot honour it" if problem["type"] == "extra_forbidden" else problem["msg"]
            raise InputError(f"{name:.80}: {reason.removeprefix('Value error, ').rstrip('.')}.") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"The request is not valid JSON: {gist(error)}") from None

    @property
    def stops(self) -> list[str]:
        """The texts at which an answer ends."""
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens go with each log-probability, or None if those are not wanted."""
        raise NotImplementedError


class TextRequest(CompletionRequest):
    """A request to `/v1/completions`: a text to go on from, as it is."""

    prompt: str | tuple[str]
    max_tokens: Annotated[int, Field(ge=1)] = 16
    logprobs: Alternatives | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1

    @property
    def text(self) -> str:
        """The prompt."""
        return self.prompt if isinstance(self.prompt, str) else self.prompt[0]

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


class ChatRequest(CompletionRequest):
    """A request to `/v1/chat/completions`: a conversation to answer."""

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    response_format: dict[Literal["type"], Literal["text"]] = {}
    store: Literal[False] = False

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs")
        if not all("role" in message for message in self.messages):
            raise ValueError("each message needs a role")
        try:
            roles = [turn["role"] for turn in self.turns]
        except InputError as error:
            raise ValueError(f"the messages have {error}") from None
        if roles[-1:] != ["user"]:
            raise ValueError("the last message has to be a user's")
        return self

    @property
    def turns(self) -> list[Message]:
        """The messages, read as training reads them."""
        return turns_in(self.messages)

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None
