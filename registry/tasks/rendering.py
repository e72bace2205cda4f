"""A chat template's text for some turns, and what that template can write."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import Any

from xxhash import xxh32_hexdigest

from registry.data.tables.fields import COLUMN_BREAK
from registry.data.tables.messages import Message, defused, pattern_of, prompted
from registry.errors import InputError, gist

OPEN_THOUGHT = re.compile(r"[<\[](think|thinking|thought|reasoning|seed:think)[>\]]\s*$", re.IGNORECASE)
"""The end of a prompt that has the model reason first."""
_WITHOUT_A_DATE = "2024-07-26"

# A template is asked to write these, to see whether and how it does.
QUESTION: list[Message] = [{"role": "user", "content": "SomeQuestion"}]
ANSWER: Message = {"role": "assistant", "content": "SomeAnswer"}
THOUGHT: Message = ANSWER | {"reasoning_content": "SomeThought"}
_FUNCTION = {"name": "some_function", "arguments": '{"some_key": "some_value"}'}
CALL: Message = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": _FUNCTION}]}
_TOOL = {"name": "some_offer", "description": "a", "parameters": {"type": "object", "properties": {}}}
_PROBES: dict[str, tuple[list[Message], Message | None, str]] = {
    "a system prompt": ([{"role": "system", "content": "SomeSystem"}, *QUESTION], None, "SomeSystem"),
    "tools": ([QUESTION[0] | {"tools": [{"type": "function", "function": _TOOL}]}], None, "some_offer"),
    "tool_calls": (QUESTION, CALL, "some_value"),
    "a tool's result": ([*QUESTION, CALL, {"role": "tool", "content": "SomeResult"}], None, "SomeResult"),
    "reasoning_content": (QUESTION, THOUGHT, "SomeThought"),
}


class Renderer:
    """Applies a tokenizer's template. What users wrote stays text in it."""

    def __init__(self, tokenizer: Any, prompt: str) -> None:
        self.tokenizer = tokenizer
        self.prompt = prompt

    @cached_property
    def special(self) -> re.Pattern[str] | None:
        """A pattern for the tokenizer's special tokens."""
        spelled = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        return pattern_of(spelled - {self.tokenizer.unk_token})

    def is_special(self, text: str) -> bool:
        """Whether a text is one of those."""
        return bool(self.special and self.special.fullmatch(text))

    @cached_property
    def writes(self) -> set[str]:
        """The parts of a conversation that the template writes. It passes over the others in silence, or fails."""
        found = set()
        for part, (turns, answer, mark) in _PROBES.items():
            with suppress(InputError):
                found |= {part} if mark in self.text(turns, answer, ask=not answer) else set()
        return found

    def check(self, turns: Sequence[Message]) -> None:
        """Refuse a conversation of which the template would leave out a part that an answer may depend on."""
        roles = {"system": "a system prompt", "tool": "a tool's result"}
        parts = {roles.get(turn["role"], "") for turn in turns} | {name for turn in turns for name in turn}
        if (needed := parts & _PROBES.keys() - {"reasoning_content"}) and (lacking := sorted(needed - self.writes)):
            self.text(turns)  # Its own complaint, if it has one, says more.
            raise InputError(
                f"The model's chat template does not write {lacking[0]}. Choose a base whose template does."
            )

    def with_thought_apart(self, turn: Message) -> Message:
        """A turn whose content starts with a block of reasoning has that under its own key, if the template reasons."""
        block = re.match(r"(?:\s*<think>)?\s*(.*?)\s*</think>\s*", turn["content"], re.DOTALL)
        if not (block and ("reasoning_content" in self.writes or OPEN_THOUGHT.search(self.text(QUESTION, ask=True)))):
            return turn
        return {"reasoning_content": block[1]} | turn | {"content": turn["content"][block.end() :]}

    def text(self, turns: Sequence[Message], answer: Message | None = None, ask: bool = False) -> str:
        """The text for some turns: as they are, with an answer to them, or as a prompt for one."""
        plain = [turn | {"content": turn["content"].replace(COLUMN_BREAK, "\n")} for turn in turns]
        messages = prompted(defused(plain, self.special), self.prompt) + defused(
            [answer] if answer else [], self.special
        )
        today = datetime.fromisoformat(messages[0].get("today", _WITHOUT_A_DATE))
        options = {"tools": messages[0].get("tools"), "add_generation_prompt": ask}
        template, forms = _without_a_clock(self.tokenizer.get_chat_template(tools=options["tools"]))
        options |= {"chat_template": template, "fixed_dates": {form: today.strftime(form) for form in forms}}
        has_calls = any("tool_calls" in message for message in messages)
        # Most templates want a call's arguments as a dict, and a few as JSON.
        for as_dict in (True, False) if has_calls else (True,):
            try:
                written = _for_templates(messages, as_dict)
                if self._wants_parts:
                    written = [own | {"content": [{"type": "text", "text": own["content"]}]} for own in written]
                return str(self.tokenizer.apply_chat_template(written, tokenize=False, **options))
            except Exception as error:  # A template is a program, and fails in any way.
                cause = gist(error)
        roles = ", ".join(message["role"] for message in messages)
        raise InputError(f"The model's chat template refuses the turns {roles:.200}: {cause}")

    @cached_property
    def _wants_parts(self) -> bool:
        """The template of a model that also sees images may pass over a plain text."""
        with suppress(Exception):
            text = self.tokenizer.apply_chat_template([*QUESTION, ANSWER], tokenize=False)
            return QUESTION[0]["content"] not in text
        with suppress(Exception):
            parts = [{"role": "user", "content": [{"type": "text", "text": "a"}]}]
            return bool(self.tokenizer.apply_chat_template(parts, tokenize=False))
        return False


@lru_cache(16)
def _without_a_clock(template: str) -> tuple[str, list[str]]:
    """A template that looks today's date up in `fixed_dates`, and the forms in which it wants that."""
    calls = re.compile(r"""strftime_now\(\s*((["'])(.*?)\2)\s*\)""")
    return calls.sub(r"fixed_dates[\1]", template), [call[3] for call in calls.finditer(template)]


def common_start(*texts: str) -> str:
    """What some texts all start with, up to any tag in which they part."""
    return re.sub(r"[<\[][^<>\[\]\s]*$", "", commonprefix(texts))  # noqa: RUF071 - these are no paths


def closing_of(tag: str) -> str:
    """The tag that closes another."""
    return f"{tag[0]}/{tag[1:]}"


def _for_templates(messages: Sequence[Message], as_dict: bool) -> list[Message]:
    """Messages with the keys that templates look for. Some need a call's id to have nine letters or digits."""
    found = []
    unanswered: dict[str, tuple[str, str]] = {}
    for number, given in enumerate(messages):
        message = {name: value for name, value in given.items() if name not in ("tools", "today", "weight")}
        if "reasoning_content" in message:
            message |= dict.fromkeys(("thinking", "reasoning"), message["reasoning_content"])
        calls = []
        for place, call in enumerate(message.get("tool_calls", ())):
            function = call["function"]
            own_id = call.get("id", f"{number} {place}")
            short_id = own_id if re.fullmatch(r"[^\W_]{9}", own_id) else f"c{xxh32_hexdigest(own_id.encode())}"
            unanswered[own_id] = (short_id, function["name"])
            arguments = json.loads(function["arguments"]) if as_dict else function["arguments"]
            calls.append(call | {"id": short_id, "function": function | {"arguments": arguments}})
        if message["role"] == "tool" and unanswered:
            answered = message.get("tool_call_id", "")
            short_id, name = unanswered.pop(answered if answered in unanswered else next(iter(unanswered)))
            message = {"name": name} | message | {"tool_call_id": short_id}
        found.append(message | {"tool_calls": calls} if calls else message)
    return found
