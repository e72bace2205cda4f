"""The body of a request for a completion. A parameter that is not listed here cannot be honoured, and is refused."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, field_validator, model_validator

from registry.data.tables.messages import Message, turns_in, with_tools
from registry.errors import InputError, gist

Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
_REMARKS = ("metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention")
_IDLE: dict[str, tuple[Any, ...]] = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": ([], ["text"]),
    "suffix": ("",),
    "stop": ("",),
    "repetition_penalty": (1,),
    "verbosity": ("medium",),
}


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
    include_obfuscation: Literal[False] = False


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

    @model_validator(mode="before")
    @classmethod
    def _without_remarks(cls, fields: Any) -> Any:
        """What changes no answer is passed over, as is what is set to ask for nothing."""
        if not isinstance(fields, dict):
            return fields
        wanted = {name: value for name, value in fields.items() if name not in _REMARKS}
        return {name: value for name, value in wanted.items() if value not in _IDLE.get(name, ())}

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

    prompt: str | Annotated[list[Annotated[StrictInt, Field(ge=0)]], Field(min_length=1)]
    """A text or its tokens."""
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: Literal[1] = 1

    @field_validator("prompt", mode="before")
    @classmethod
    def _alone(cls, prompt: Any) -> Any:
        """Clients send a batch of one."""
        if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
            return prompt
        if len(prompt) > 1:
            raise ValueError("send one prompt in each request. Those that come together are answered together")
        return prompt[0]

    @model_validator(mode="after")
    def _asks_for_something(self) -> Self:
        if not (self.max_tokens or self.echo):
            raise ValueError("max_tokens may be 0 only with echo")
        return self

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
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["none", "auto"] = "auto"
    parallel_tool_calls: bool = True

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
        if "user" not in roles or roles[-1] not in ("user", "tool"):
            raise ValueError("the last message has to be a user's, or a tool's after one")
        return self

    @property
    def turns(self) -> list[Message]:
        """The messages, read as training reads them."""
        return with_tools(turns_in(self.messages), self.tools if self.tool_choice == "auto" else [])

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None
