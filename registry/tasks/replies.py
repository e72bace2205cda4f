"""What a chat model has written, parted into its answer, its reasoning and its calls of tools."""

import copy
import json
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from registry.errors import InputError, warn
from registry.tasks.rendering import ANSWER, CALL, OPEN_THOUGHT, QUESTION, THOUGHT, Renderer, closing_of, common_start


class Answer(str):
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
        self._fed = 0
        self._parts = {"content": "", "reasoning": ""}
        self._calls: list[dict[str, Any]] = []

    def read(self, text: str, is_last: bool) -> Self:
        """Take in all that has been written so far, with its special tokens."""
        text = text if is_last else text.rstrip("\ufffd")
        try:
            self._take(self._parser.feed(text[self._fed :]))
            self._fed = len(text)
            if is_last:
                self._take(self._parser.finalize()[1])
        except (ValueError, KeyError, TypeError):
            warn("The model wrote a call of a tool that cannot be read, or that was cut short. It is left out.")
        return self

    @property
    def answer(self) -> Answer:
        """What is known of the reply so far."""
        content, reasoning = (self._special.sub("", part) if self._special else part for part in self._parts.values())
        found = Answer(content.strip())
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
    plain = renderer.text(QUESTION, ANSWER)
    fields: dict[str, Any] = {}
    text = renderer.text(QUESTION, THOUGHT) if "reasoning_content" in renderer.writes else ""
    block = re.search(r"([<\[][^<>\[\]]*[>\]]\w*)\s*SomeThought\s*(\S.*?)\s*SomeAnswer", text, re.DOTALL)
    tag = (opened := OPEN_THOUGHT.search(opening)) and opened[0].strip()
    if tag := tag or ("<think>" if "<think>" in renderer.tokenizer.get_added_vocab() else None):
        fields["reasoning_content"] = {"open": tag, "close": closing_of(tag), "content": "text"}
    elif block:
        fields["reasoning_content"] = {"open": block[1], "close_pattern": _loosely(block[2]), "content": "text"}
    text = renderer.text(QUESTION, CALL) if "tool_calls" in renderer.writes else ""
    start = len(common_start(plain, text))
    if call := re.match(r'(.+?)some_function(.+?)\{\s*"some_key":\s*"some_value"\s*\}(.*)', text[start:], re.DOTALL):
        ending = plain.rpartition(ANSWER["content"])[2]
        closing = call[3].removesuffix(ending) if re.search(r"\w", call[3].removesuffix(ending)) else call[3]
        fields["tool_calls"] = {
            "open_pattern": rf"{_loosely(call[1])}(?P<name>[\w.-]+){_loosely(call[2])}",
            "close_pattern": _loosely(closing),
            "repeats": True,
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        }
    anchor = OPEN_THOUGHT.sub("", opening).rpartition(QUESTION[0]["content"])[2]
    return {"start_anchor": anchor, "fields": fields | {"content": {"content": "text"}}} if fields else None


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
