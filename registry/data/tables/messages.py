"""A conversation's messages: read from the forms that trainers and APIs use, and kept as text."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date
from itertools import islice
from typing import Any, TypeAlias

from registry.data.tables.fields import items_in, text_in
from registry.errors import InputError

Message: TypeAlias = dict[str, Any]
"""A `role` and its `content`, with any `reasoning_content`, `tool_calls`, `tool_call_id` and `name` as OpenAI has them.

An answer that is not to be learnt has the `weight` 0. The first message has the conversation's `tools`.
"""
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
}
REASONING_NAMES = ("reasoning_content", "reasoning", "thinking")
"""What reasoning goes by, in a message or as a column."""
_LEARNT_IF = ("weight", "loss_weight", "loss", "loss_mask", "train", "training", "trainable", "label")
_SKIPPED_IF = ("mask", "masked")
_TEXT_PARTS = ("text", "input_text", "output_text")
_MOST_OPENINGS = 8


def turns_in(value: Any, role: str = "user") -> list[Message]:
    """The turns of a list of messages, or of that list as text. Any other text is one turn with this role."""
    items = items_in(parsed(value) if looks_like_messages(value) else value)
    if items and all(isinstance(item, Mapping) and not {"role", "from"}.isdisjoint(item) for item in items):
        turns = (turn for turn in map(_message, items) if turn["content"] or turn["role"] != "system")
        return with_tools(list(turns), items[0].get("tools"))
    return [{"role": role, "content": content}] if (content := content_of(value)) else []


def text_of(turns: Sequence[Message], role: str = "user") -> str:
    """Some turns as one text, which `turns_in` reads. A lone plain one with this role stays as it is."""
    if not any(turn["role"] == role and (turn["content"] or turn.get("tool_calls")) for turn in turns):
        return ""
    if len(turns) == 1 and len(turns[0]) == 2 and not looks_like_messages(turns[0]["content"]):
        return str(turns[0]["content"])
    return json.dumps(list(turns), ensure_ascii=False, default=str)


def openings_of(text: str) -> Iterator[tuple[str, int]]:
    """What was said up to each of a conversation's first questions, with the user's number of words by then."""
    turns = [turn for turn in turns_in(text) if turn["role"] != "system"]
    questions = (number for number, turn in enumerate(turns) if turn["role"] == "user")
    for number in list(islice(questions, _MOST_OPENINGS)) or [0]:
        said = turns[: number + 1]
        asked = " ".join(turn["content"] for turn in said if turn["role"] == "user")
        yield "\n".join(turn["content"] for turn in said), max(len(asked.split()), len(asked.encode()) // 10)


def with_tools(turns: list[Message], tools: Any) -> list[Message]:
    """Some turns, with the tools that are on offer, if there are any."""
    listed = items_in(parsed(tools))
    if listed is None and text_in(tools) != "":
        raise InputError("tools that are not a list")
    if not (turns and listed):
        return turns
    functions = [_without_nulls(parsed(tool)) for tool in listed]
    if not all(
        isinstance(tool, dict) and isinstance(own := tool.get("function", tool), dict) and "name" in own
        for tool in functions
    ):
        raise InputError("a tool that has no name")
    offered = [tool if "function" in tool else {"type": "function", "function": tool} for tool in functions]
    return [turns[0] | {"tools": offered}, *turns[1:]]


def dated(question: str, day: date) -> str:
    """A conversation as it is asked on some day, for a template that writes today's date."""
    first, *rest = turns_in(question) or [{"role": "user", "content": ""}]
    return json.dumps([first | {"today": str(day)}, *rest])


def is_unwanted(fields: Mapping[str, Any]) -> bool:
    """Whether a turn or a row is marked as not to be learnt."""
    said = {name: str(text_in(fields[name])).lower() for name in (*_LEARNT_IF, *_SKIPPED_IF) if name in fields}
    return any(word in (("1", "true") if name in _SKIPPED_IF else ("0", "0.0", "false")) for name, word in said.items())


def looks_like_messages(value: Any) -> bool:
    """Whether a text starts as a list of messages does."""
    is_list = isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["']\w+["']\s*:""", value)
    return bool(is_list and re.search(r"""["'](role|from|content|value)["']\s*:""", value))


def parsed(value: Any) -> Any:
    """A CSV holds a list or a dict as JSON, or as pandas prints it. Any other value stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, lambda text: ast.literal_eval(re.sub(r"\}\n \{", "}, {", text))):
            with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                return parse(value.strip())
    return value


def content_of(value: Any) -> str:
    """A message's text, which may come in parts."""
    parts = items_in(value)
    if parts is not None and all(isinstance(part, Mapping) and part.get("type") in _TEXT_PARTS for part in parts):
        texts = (content_of(part.get("text") or part.get("value") or part.get("content")) for part in parts)
        return "\n".join(filter(None, texts))
    if (text := text_in(value)) is None:
        kinds = (part.get("type") for part in parts or () if isinstance(part, Mapping))
        other = next((kind for kind in kinds if kind not in _TEXT_PARTS), None)
        raise InputError(f"a part of the type {other!r:.40}" if other else "a message that is not plain text")
    return text


def pattern_of(special_tokens: Iterable[str]) -> re.Pattern[str] | None:
    """A pattern that finds any of a tokenizer's special tokens, if it has some."""
    alternatives = "|".join(map(re.escape, special_tokens))
    return re.compile(alternatives) if alternatives else None


def defused(value: Any, special: re.Pattern[str] | None) -> Any:
    """Some texts in which each special token that they spell is broken by a zero-width space, and so stays text."""
    if isinstance(value, dict):
        return {defused(name, special): defused(part, special) for name, part in value.items()}
    if isinstance(value, list):
        return [defused(part, special) for part in value]
    if special and isinstance(value, str):
        return special.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", value)
    return value


def prompted(turns: Sequence[Message], prompt: str) -> list[Message]:
    """Some turns with a task's prompt before the last question, or around it where the prompt holds `{text}`."""
    before, _, after = prompt.partition("{text}")
    last = max((number for number, turn in enumerate(turns) if turn["role"] == "user"), default=None)
    return [turn | {"content": before + turn["content"] + after} if n == last else turn for n, turn in enumerate(turns)]


def _message(item: Mapping[str, Any]) -> Message:
    role = str(item.get("role") or item.get("from")).strip().lower()
    if role not in _ROLES:
        raise InputError(f"the role {role!r:.40}, which is none of system, user, assistant and tool")
    said = item["content"] if item.get("content") is not None else item.get("value", item.get("text"))
    message: Message = {"role": _ROLES[role], "content": ""}
    calls = item.get("tool_calls") if text_in(item.get("tool_calls")) != "" else item.get("function_call")
    if role == "function_call":
        calls = said
    elif message["role"] == "tool" and isinstance(said, Mapping):
        message["content"] = json.dumps(_without_nulls(said), ensure_ascii=False, default=str)
    else:
        message["content"] = content_of(said)
    more = {name: text_in(item.get(name)) for name in ("tool_call_id", "name") if message["role"] == "tool"}
    message |= {name: text for name, text in (more | {"today": item.get("today")}).items() if text}
    if message["role"] != "assistant":
        return message
    thoughts = (content_of(item.get(name)) for name in REASONING_NAMES)
    if thought := next(filter(None, thoughts), None):
        message["reasoning_content"] = thought
    if text_in(calls) != "" and (listed := [calls] if (own := items_in(calls := parsed(calls))) is None else own):
        message["tool_calls"] = list(map(_call, listed))
    is_empty = not (message["content"] or "tool_calls" in message)
    return message | {"weight": 0} if is_empty or is_unwanted(item) else message


def _call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise InputError("a call of a tool that has no name")
    given = function.get("arguments", function.get("parameters"))
    if not isinstance(
        arguments := parsed(given or "{}") if not isinstance(given, Mapping) else _without_nulls(given), dict
    ):
        raise InputError("a call of a tool whose arguments are not a JSON object")
    named = {"id": call["id"]} if isinstance(call.get("id"), str) else {}
    return named | {
        "type": "function",
        "function": {"name": function["name"], "arguments": json.dumps(arguments, ensure_ascii=False, default=str)},
    }


def _without_nulls(value: Any) -> Any:
    """Parquet gives every dict of a column the keys of all the others."""
    if isinstance(value, Mapping):
        return {name: _without_nulls(part) for name, part in value.items() if part is not None}
    return value if (items := items_in(value)) is None else list(map(_without_nulls, items))
