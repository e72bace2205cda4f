"""Chat rows in their usual forms: `messages`, ShareGPT, prompt and completion, and Alpaca.

A conversation is kept as a `text`, which is all that comes before its last answer, and that answer as its `summary`.
"""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from registry.errors import InputError
from registry.tables.cells import ABSENT, AnyOf, Cells, cell_in, column_key
from registry.tables.fields import COLUMN_BREAK, Clean, Cleaner, Several, items_in, names_of, text_in

Message: TypeAlias = dict[str, str]
"""A `role` and its `content`."""

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
_PROMPT_COLUMNS = ("prompt", "instruction")
_ANSWER_COLUMNS = ("completion", "output", "response")
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
}


class Conversations(Cleaner):
    """Reads a conversation out of each row, whichever form it has."""

    @staticmethod
    def recognises(names: Iterable[str], columns: Mapping[str, Any]) -> bool:
        """Texts with labels or summaries come first. A `text` without either may be the conversation, spelt out."""
        keys = set(map(column_key, names))
        found = {role for role, own in columns.items() if own and keys.issuperset(map(column_key, names_of(own)))}
        if columns["text"] != "text":
            return "text" in found and set(map(column_key, names_of(columns["text"]))) <= set(CONVERSATION_COLUMNS)
        if "text" in found and found & {"label", "summary"}:
            return False
        has_answers = "summary" in found or not keys.isdisjoint(_ANSWER_COLUMNS)
        return (has_answers and not keys.isdisjoint(_PROMPT_COLUMNS)) or not keys.isdisjoint(CONVERSATION_COLUMNS)

    def names(self, roles: Iterable[str]) -> list[str]:
        return wanted_columns(self.columns["text"]) if "text" in roles else []

    def batches(self, batches: Iterable[Cells], origin: str, also: Sequence[str] = ()) -> Iterator[Clean]:
        columns = dict(self.columns) | {"text": "=text", "summary": "=summary"}
        plain = Cleaner(columns, self.needs, self.may_have, dropped=self.dropped)
        for clean in plain.batches(map(self._as_pairs, batches), origin, also):
            self.seen += plain.seen
            plain.seen = 0
            yield clean

    def _as_pairs(self, batch: Cells) -> Cells:
        """The batch with two more columns: what comes before each row's last answer, and that answer."""
        rows = []
        faults = dict(batch.faults)
        for record in batch.records():
            text = answer = ""
            try:
                turns = conversation_in(record.cells, self.columns["text"], str(self.columns.get("summary", "summary")))
                last = max((number for number, turn in enumerate(turns) if turn["role"] == "assistant"), default=None)
                text = text_of(turns[:last])
                answer = "" if last is None else turns[last]["content"]
            except InputError as error:
                faults.setdefault(record.line, str(error))
            if not answer and "summary" in self.needs:
                faults.setdefault(record.line, "no answer")
            rows.append(record.cells | {"=text": text, "=summary": answer})
        return Cells(batch.lines, rows, faults=faults)


def wanted_columns(text: str | Sequence[str]) -> list[str]:
    """The columns that a table must have: those that were named for its text, or else any of the usual ones."""
    return [AnyOf("text", *CONVERSATION_COLUMNS, *_PROMPT_COLUMNS)] if text == "text" else names_of(text)


def conversation_in(cells: Mapping[str, Any], text: str | Sequence[str], answer: str = "summary") -> list[Message]:
    """A row's turns, with its answer if it has one. `text` and `answer` are the columns that a user named."""

    def cell(*names: str) -> Any:
        found = (cell_in(cells, name) for name in names)
        return next((each for each in found if each is not ABSENT and text_in(each) != ""), None)

    if len(names_of(text)) > 1:
        prompt: Any = Several((name, cell(name)) for name in text)
    else:
        prompt = cell(*names_of(text)) if text != "text" else cell(*CONVERSATION_COLUMNS, *_PROMPT_COLUMNS, "text")
    turns = turns_in(prompt)
    if text == "text" and turns and cell("instruction") is not None and (given := cell("input")) is not None:
        turns[-1]["content"] += f"\n\n{_content(given)}"
    earlier = [_content(part) for pair in items_in(_parsed(cell("history"))) or () for part in items_in(pair) or ()]
    turns = [{"role": ("user", "assistant")[n % 2], "content": said} for n, said in enumerate(earlier)] + turns
    if (system := cell("system")) is not None and turns and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": _content(system)})
    if turns and turns[-1]["role"] == "assistant":
        return turns
    return turns + turns_in(cell(answer, *(_ANSWER_COLUMNS if answer == "summary" else ())), "assistant")


def question_in(cells: Mapping[str, Any], text: str | Sequence[str] = "text") -> str:
    """A row's conversation as a text to answer. If it ends with an answer, that is left out."""
    turns = conversation_in(cells, text)
    if not (question := text_of(turns[:-1] if turns and turns[-1]["role"] == "assistant" else turns)):
        raise InputError("no message from a user")
    return question


def turns_in(value: Any, role: str = "user") -> list[Message]:
    """The turns of a list of messages, or of that list as text. Any other text is one turn with this role."""
    items = items_in(_parsed(value))
    if items and all(isinstance(item, Mapping) and not {"role", "from"}.isdisjoint(item) for item in items):
        return [turn for turn in map(_message, items) if turn["content"] or turn["role"] != "system"]
    return [{"role": role, "content": content}] if (content := _content(value)) else []


def text_of(turns: Sequence[Message]) -> str:
    """Some turns as one text, which `turns_in` reads. A lone question stays as it is."""
    if not any(turn["role"] == "user" and turn["content"] for turn in turns):
        return ""
    if len(turns) == 1 and isinstance(_parsed(turns[0]["content"]), str):
        return turns[0]["content"]
    return json.dumps(list(turns), ensure_ascii=False)


def pattern_of(special_tokens: Iterable[str]) -> re.Pattern[str] | None:
    """A pattern that finds any of a tokenizer's special tokens, if it has some."""
    alternatives = "|".join(map(re.escape, special_tokens))
    return re.compile(alternatives) if alternatives else None


def defused(text: str, special: re.Pattern[str] | None) -> str:
    """A text in which each special token that it spells is broken by a zero-width space, and so stays text."""
    return special.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text) if special else text


def prompted(turns: Sequence[Message], prompt: str) -> list[Message]:
    """Some turns with a task's prompt before the last of them, or around it where the prompt holds `{text}`."""
    before, _, after = prompt.partition("{text}")
    return [*turns[:-1], turns[-1] | {"content": before + turns[-1]["content"] + after}]


def _parsed(value: Any) -> Any:
    """A CSV holds a list of messages as JSON, or as pandas prints it."""
    if isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""", value):
        for parse in (json.loads, lambda text: ast.literal_eval(re.sub(r"\}\n \{", "}, {", text))):
            with suppress(ValueError, SyntaxError, MemoryError, RecursionError):
                return parse(value.strip())
    return value


def _message(item: Mapping[str, Any]) -> Message:
    role = str(item.get("role") or item.get("from")).strip().lower()
    if items_in(item.get("tool_calls")) or item.get("function_call"):
        raise InputError("a call of a tool")
    if role not in _ROLES:
        raise InputError(f"the role {role!r:.40}, which is none of system, user and assistant")
    return {"role": _ROLES[role], "content": _content(item.get("content", item.get("value")))}


def _content(value: Any) -> str:
    """A message's text, which OpenAI's format may give in parts."""
    parts = items_in(value)
    if parts and all(isinstance(part, Mapping) and part.get("type") == "text" for part in parts):
        value = Several((str(number), part.get("text")) for number, part in enumerate(parts))
    if (text := text_in(value)) is None:
        raise InputError("a message that is not plain text")
    return text.replace(COLUMN_BREAK, "\n") if parts else text
