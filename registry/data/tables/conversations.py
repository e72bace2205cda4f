"""Chat rows in their usual forms: `messages`, ShareGPT, prompt and completion, Alpaca, and pairs of preferences.

A conversation is kept as a `text`, which is all that comes before its last answer, and that answer as its `summary`.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from registry.data.tables.cells import ABSENT, AnyOf, Cells, Record, cell_in, check_single, column_key
from registry.data.tables.fields import Clean, Cleaner, Several, items_in, names_of, text_in
from registry.data.tables.messages import (
    REASONING_NAMES,
    Message,
    content_of,
    is_unwanted,
    looks_like_messages,
    parsed,
    text_of,
    turns_in,
    with_tools,
)
from registry.errors import InputError, some

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
_PROMPT_COLUMNS = ("prompt", "instruction")
_ANSWER_COLUMNS = ("completion", "output", "response", "chosen")
_SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
_CONTEXT_COLUMNS = ("input", "context", "contexts", "document", "documents", "passage", "passages", "question")
_MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos")
_READ = (
    *(*CONVERSATION_COLUMNS, *_PROMPT_COLUMNS, *_ANSWER_COLUMNS, *_SYSTEM_COLUMNS, *_CONTEXT_COLUMNS),
    *(*REASONING_NAMES, "history", "tools", "functions"),
)
_PROSE_WORDS = 8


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
        is_whole = not keys.isdisjoint(CONVERSATION_COLUMNS) or keys >= {"chosen", "rejected"}
        return (has_answers and not keys.isdisjoint(_PROMPT_COLUMNS)) or is_whole

    def names(self, roles: Iterable[str]) -> list[str]:
        return wanted_columns(self.columns["text"]) if "text" in roles else []

    def batches(self, batches: Iterable[Cells], origin: str, also: Sequence[str] = ()) -> Iterator[Clean]:
        columns = dict(self.columns) | {"text": "=text", "summary": "=summary"}
        plain = Cleaner(columns, self.needs, self.may_have, dropped=self.dropped, guessed=self.guessed)
        for clean in plain.batches((self._as_pairs(batch, origin) for batch in batches), origin, also):
            self.seen += plain.seen
            plain.seen = 0
            yield clean

    def _as_pairs(self, batch: Cells, origin: str) -> Cells:
        """The batch with two more columns: what comes before each row's last answer, and that answer."""
        check_single(origin, [*self.names(["text"]), *_READ], batch.names())
        rows = []
        faults = dict(batch.faults)
        for record in batch.records():
            text = answer = ""
            try:
                text, answer = self._pair(record)
            except InputError as error:
                faults.setdefault(record.line, str(error))
            if not answer and "summary" in self.needs:
                faults.setdefault(record.line, "no answer")
            rows.append(record.cells | {"=text": text, "=summary": answer})
        if rows and self.columns["text"] == "text" and (unread := _unread_prose(rows[0])):
            remedy = "If it belongs there, name all the prompt's columns with --text."
            self.dropped.notes.add(f"The text in {some(map(repr, unread))} is not read as part of the prompt. {remedy}")
        return Cells(batch.lines, rows, faults=faults)

    def _pair(self, record: Record) -> tuple[str, str]:
        marks = {column_key(name): cell for name, cell in record.cells.items()}
        if is_unwanted(marks) or is_unwanted({"label": marks.get("kto_tag")}):
            raise InputError("a mark that says not to learn it")
        turns = conversation_in(record.cells, self.columns["text"], str(self.columns.get("summary", "summary")))
        answers = [number for number, turn in enumerate(turns) if turn["role"] == "assistant"]
        learnt = [number for number in answers if "weight" not in turns[number]]
        if not learnt and any(turns[number]["content"] for number in answers):
            raise InputError("a mark that says not to learn it")
        if not learnt:
            return text_of(turns[: answers[-1] if answers else None]), ""
        self.dropped.turns += len(answers) - len(learnt)
        return text_of(turns[: learnt[-1]]), text_of(turns[learnt[-1] :][:1], "assistant")


def wanted_columns(text: str | Sequence[str]) -> list[str]:
    """The columns that a table must have: those that were named for its text, or else any of the usual ones."""
    return [AnyOf("text", *CONVERSATION_COLUMNS, *_PROMPT_COLUMNS, "chosen")] if text == "text" else names_of(text)


def conversation_in(cells: Mapping[str, Any], text: str | Sequence[str], answer: str = "summary") -> list[Message]:
    """A row's turns, with its answer if it has one. `text` and `answer` are the columns that a user named."""

    def present(*names: str) -> list[Any]:
        found = (cell_in(cells, name) for name in names)
        return [each for each in found if each is not ABSENT and text_in(each) != "" and items_in(each) != []]

    def cell(*names: str) -> Any:
        return next(iter(present(*names)), None)

    if media := [name for name in _MEDIA_COLUMNS if present(name)]:
        raise InputError(f"something in the column {media[0]!r}, which a model of text cannot read")
    if len(names_of(text)) > 1:
        prompt: Any = Several((name, cell(name)) for name in text)
    else:
        prompt = cell(*names_of(text)) if text != "text" else cell(*CONVERSATION_COLUMNS, *_PROMPT_COLUMNS, "text")
    turns = _whole(prompt, "user")
    if text == "text":
        turns = _with_parts(turns, present(*_PROMPT_COLUMNS, *_CONTEXT_COLUMNS) if turns else [], prompt)
    turns = _history(cell("history")) + turns
    if not (turns and turns[-1]["role"] == "assistant"):
        given = _whole(cell(answer, *(_ANSWER_COLUMNS if answer == "summary" else ())), "assistant")
        if len(given) == 1 and (thought := text_in(cell(*REASONING_NAMES))):
            given = [given[0] | {"reasoning_content": thought} | given[0]]
        is_whole = any(turn["role"] == "user" and turn in turns for turn in given) or not turns
        turns = given if is_whole else turns + given
    if turns and (system := content_of(cell(*_SYSTEM_COLUMNS))):
        if turns[0]["role"] != "system":
            turns = with_tools([{"role": "system", "content": system}, *turns], turns[0].pop("tools", None))
        elif system not in turns[0]["content"]:
            turns[0]["content"] = f"{system}\n\n{turns[0]['content']}"
    return with_tools(turns, cell("tools", "functions"))


def question_in(cells: Mapping[str, Any], text: str | Sequence[str] = "text") -> str:
    """A row's conversation as a text to answer. If it ends with an answer, that is left out."""
    turns = conversation_in(cells, text)
    if not (question := text_of(turns[:-1] if turns and turns[-1]["role"] == "assistant" else turns)):
        raise InputError("no message from a user")
    return question


def _whole(cell: Any, role: str) -> list[Message]:
    if looks_like_messages(cell) and isinstance(parsed(cell), str):
        raise InputError("a list of messages that is cut short, or is no valid JSON")
    return turns_in(cell, role)


def _with_parts(turns: list[Message], parts: Sequence[Any], prompt: Any) -> list[Message]:
    """The turns with the other columns of their prompt, after the first question. One that they hold is a copy."""
    is_list = len(turns) > 1
    for part in (part for part in parts if part is not prompt and not looks_like_messages(part)):
        items = [part] if (listed := items_in(part)) is None else listed
        texts = (
            json.dumps(item, ensure_ascii=False, default=str) if text_in(item) is None else content_of(item)
            for item in items
        )
        said = "\n\n".join(texts)
        first = next((turn for turn in turns if turn["role"] == "user"), None)
        if first and not (is_list and any(said in turn["content"] for turn in turns)) and said != first["content"]:
            first["content"] += f"\n\n{said}"
    return turns


def _history(cell: Any) -> list[Message]:
    """Earlier turns, as messages or as pairs of a question and its answer."""
    if (items := [] if cell is None else items_in(parsed(cell))) and isinstance(items[0], Mapping):
        return turns_in(items)
    if items is None or any(len(items_in(pair) or ()) != 2 for pair in items):
        raise InputError("a `history` that is neither messages nor pairs of texts")
    roles = ("user", "assistant")
    return turns_in([{"role": role, "content": said} for pair in items for role, said in zip(roles, pair, strict=True)])


def _unread_prose(row: Mapping[str, Any]) -> list[str]:
    """The columns of a row that hold some sentences, and that its conversation lacks."""
    known = {*_READ, "text", "summary", "rejected", "=text", "=summary"}
    others = {name: cell for name, cell in row.items() if column_key(name) not in known and isinstance(cell, str)}
    said = " ".join(turn["content"] for name in ("=text", "=summary") for turn in turns_in(row[name]))
    return [name for name, cell in others.items() if len(cell.split()) >= _PROSE_WORDS and cell.strip() not in said]
