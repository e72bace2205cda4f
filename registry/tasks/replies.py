"""What a chat model has written, parted into its answer, its reasoning and its calls of tools."""

import copy
import json
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from registry.data.tables.messages import Message
from registry.errors import InputError
from registry.tasks.rendering import ANSWER, CALL, OPEN_THOUGHT, QUESTION, THOUGHT, Renderer, closing_of, common_start


class ChatAnswer(str):
    """A model's answer as text. What else it wrote is in attributes, and under keys, with OpenAI's names."""

    reasoning_content: str | None = None
    tool_calls: Sequence[dict[str, Any]] = ()

    @property
    def content(self) -> str:
        """The answer alone."""
        return str.__str__(self)

    def extras(self) -> dict[str, Any]:
        """Its reasoning and its calls, as far as it has any."""
        return {name: part for name in ("reasoning_content", "tool_calls") if (part := getattr(self, name))}

    def __getitem__(self, key: Any) -> Any:
        return getattr(self, key) if isinstance(key, str) else super().__getitem__(key)

    def __repr__(self) -> str:
        return repr({"content": self.content, **self.extras()} if self.extras() else self.content)


class ReplyReader:
    """Reads a reply as it comes, through transformers' parser."""

    def __init__(self, renderer: Renderer, schema: dict[str, Any], prompt: str, tools: Any) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._special = renderer.special
        self._parser = ResponseParser(schema, prefix=prompt, tools=tools)
        self.is_broken = False
        """Whether a call was cut short, or is not valid. It is left out."""
        self._fed = 0
        self._parts = {"content": "", "reasoning": ""}
        self._calls: list[dict[str, Any]] = []

    def read(self, text: str, is_last: bool) -> Self:
        """Take in all that has been written so far, with its special tokens."""
        if self.is_broken:
            return self
        text = text if is_last else text.rstrip("\ufffd")
        try:
            self._take(self._parser.feed(text[self._fed :]))
            self._fed = len(text)
            if is_last:
                self._take(self._parser.finalize()[1])
        except (ValueError, KeyError, TypeError):
            self.is_broken = True
        return self

    @property
    def answer(self) -> ChatAnswer:
        """What is known of the reply so far."""
        content, reasoning = (self._special.sub("", part) if self._special else part for part in self._parts.values())
        found = ChatAnswer(content.strip())
        found.reasoning_content = reasoning.strip() or None
        found.tool_calls = list(self._calls)
        return found

    def _take(self, events: Sequence[dict[str, Any]]) -> None:
        for event in events:
            if event["field"] != "tool_calls" and event["type"] == "region_chunk":
                self._parts["content" if event["field"] == "content" else "reasoning"] += event["text"]
            elif event["field"] == "tool_calls" and event["type"] == "region_close":
                value = event["value"]
                self._calls += map(_as_openais, value if isinstance(value, list) else [value])


def schema_of(renderer: Renderer) -> dict[str, Any] | None:
    """How a template's replies are parsed: as its tokenizer says, or TRL knows, or it shows. A plain one has none."""
    tokenizer = renderer.tokenizer
    shown = _shown_schema(renderer)
    if not (known := getattr(tokenizer, "response_template", None)) and (shown or "tool_calls" in renderer.writes):
        from trl.chat_template_utils import add_response_schema

        with suppress(ValueError):
            known = add_response_schema(copy.copy(tokenizer)).response_template
    return dict(known) if known else shown


def check_calls_are_read(schema: dict[str, Any] | None) -> None:
    """Refuse to offer tools to a model whose calls would come back as markup."""
    if "tool_calls" not in (schema or {}).get("fields", ()):
        raise InputError("This model's calls of tools cannot be read. Give its tokenizer a `response_template`.")


def _shown_schema(renderer: Renderer) -> dict[str, Any] | None:
    """A schema from how the template writes a thought, and a call whose arguments are JSON."""
    opening = renderer.text(QUESTION, ask=True)
    anchor = OPEN_THOUGHT.sub("", opening).rpartition(QUESTION[0]["content"])[2]
    fields = {"content": {"content": "text"}} | _fields_of_a_thought(renderer, opening)
    if "tool_calls" in renderer.writes and (calls := _field_of_calls(renderer)):
        schema = {"start_anchor": anchor, "fields": fields | {"tool_calls": calls}}
        call = renderer.text(QUESTION, CALL)
        answer = (
            ReplyReader(renderer, schema, opening, None).read(call[len(common_start(opening, call)) :], True).answer
        )
        if [own["function"] for own in answer.tool_calls] == [CALL["tool_calls"][0]["function"]]:
            return schema
    return {"start_anchor": anchor, "fields": fields} if len(fields) > 1 else None


def _fields_of_a_thought(renderer: Renderer, opening: str) -> dict[str, Any]:
    def lead(turn: Message) -> str:
        text = renderer.text(QUESTION, turn)
        return text[len(common_start(opening, text)) :].rpartition(ANSWER["content"])[0]

    reasoned = lead(THOUGHT) if "reasoning_content" in renderer.writes else ""
    before, _, between = reasoned.partition(THOUGHT["reasoning_content"])
    up_to_it = reasoned and renderer.text(QUESTION, THOUGHT).partition(THOUGHT["reasoning_content"])[0]
    opened = OPEN_THOUGHT.search(opening) or OPEN_THOUGHT.search(up_to_it)
    if opened or "<think>" in renderer.tokenizer.get_added_vocab():
        tag = opened[0].strip() if opened else "<think>"
        return {"reasoning_content": {"open": tag, "close": closing_of(tag), "content": "text"}}
    plain = lead(ANSWER).strip()
    closing = between.strip().removesuffix(plain)
    if not (before.strip() and closing):
        return {}
    thought = {"open_pattern": _loosely(before), "close_pattern": _loosely(closing), "content": "text"}
    return {"reasoning_content": thought} | ({"content": {"open": plain, "content": "text"}} if plain else {})


def _field_of_calls(renderer: Renderer) -> dict[str, Any] | None:
    plain = renderer.text(QUESTION, ANSWER)
    text = renderer.text(QUESTION, CALL)
    shape = r'(.+?)some_function(.+?)\{\s*"some_key":\s*"some_value"\s*\}(.*)'
    if not (call := re.match(shape, text[len(common_start(plain, text)) :], re.DOTALL)):
        return None
    closing = call[3].removesuffix(plain.rpartition(ANSWER["content"])[2])
    return {
        "open_pattern": rf"{_loosely(call[1])}\s*(?P<name>[\w.-]+)\s*{_loosely(call[2])}",
        "close_pattern": _loosely(closing if re.search(r"\w", closing) else call[3]),  # A brace alone ends too much.
        "repeats": True,
        "content": "json",
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }


def _loosely(text: str) -> str:
    """A pattern for a text with any spacing, and with any id of a call."""
    return re.sub(r"c[0-9a-f]{8}", r"[\\w-]+", r"\s*".join(map(re.escape, text.split())))


def _as_openais(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    arguments = function.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {
        "id": f"call_{uuid.uuid4().hex[:24]}",
        "type": "function",
        "function": {"name": function["name"], "arguments": text},
    }
