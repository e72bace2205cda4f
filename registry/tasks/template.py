"""A tokenizer's chat template, as the tokens to read and the tokens to answer with."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from registry.data.tables.fields import COLUMN_BREAK
from registry.data.tables.messages import Message, defused
from registry.errors import InputError
from registry.tasks.cutting import with_shared_room
from registry.tasks.examples import Example
from registry.tasks.rendering import ANSWER, CALL, OPEN_THOUGHT, QUESTION, THOUGHT, Renderer, closing_of, common_start
from registry.tasks.replies import ReplyReader, check_calls_are_read, schema_of

_LONGEST_PREFILL = 40
"""The most characters with which a prompt begins the answer, as with an empty block of reasoning."""


class ChatTemplate:
    """Turns conversations into tokens, as `apply_chat_template` does. `prompt` is the task's own."""

    def __init__(self, tokenizer: Any, prompt: str = "") -> None:
        self.tokenizer = tokenizer
        self.renderer = Renderer(tokenizer, prompt)

    def source(self, turns: Sequence[Message], most: int | None = None) -> list[int]:
        """The tokens that ask for the next answer, and at most this many."""
        self.renderer.check(turns)
        return self._fitted(turns, most)[1]

    def target(self, answer: str) -> list[int]:
        """The tokens of a plain answer, up to the one that ends it."""
        return self._example(QUESTION, self.source(QUESTION), {"role": "assistant", "content": answer}).target

    def examples(self, turns: Sequence[Message], most_read: int, most_written: int) -> list[Example]:
        """What teaches each of the assistant's turns. It is one example, unless the template rewrites the past."""
        self.renderer.check(turns)
        examples: list[Example] = []
        before: list[Message] = []
        for turn in turns:
            if turn["role"] == "assistant" and "weight" not in turn and any(own["role"] == "user" for own in before):
                before, source = self._fitted(before, most_read)
                example = self._example(before, source, turn)
                example = example._replace(target=example.target[:most_written])
                if examples and example.source[: examples[-1].length] == examples[-1].source + examples[-1].target:
                    example = example._replace(earlier_answers=examples.pop().scored)
                examples.append(example)
            before.append(turn)
        return examples

    def reader(self, source: Sequence[int], turns: Sequence[Message]) -> ReplyReader | None:
        """What reads the reply to a prompt, unless the template has only plain answers."""
        if tools := turns[0].get("tools"):
            check_calls_are_read(self.schema)
        return ReplyReader(self.renderer, self.schema, self.tokenizer.decode(source), tools) if self.schema else None

    @cached_property
    def schema(self) -> dict[str, Any] | None:
        """How its replies are parsed, unless they are plain."""
        return schema_of(self.renderer)

    @cached_property
    def end_token(self) -> int:
        """The special token that the template puts after an answer, or else the end-of-text token."""
        after = self.renderer.text(QUESTION, ANSWER).rpartition(ANSWER["content"])[2]
        reasons = "reasoning_content" in self.renderer.writes
        within = self.renderer.text(QUESTION, THOUGHT).partition(THOUGHT["reasoning_content"])[2] if reasons else ""
        specials = self.renderer.special.findall(after) if self.renderer.special else []
        # One that also ends a thought would cut the answer off.
        ending = [token for token in specials if token not in within.rpartition(ANSWER["content"])[0]]
        token = self.tokenizer.convert_tokens_to_ids(ending[0]) if ending else self.tokenizer.eos_token_id
        if token is None:
            raise InputError("The tokenizer has no end-of-text token, so the model cannot end an answer.")
        return int(token)

    @cached_property
    def end_tokens(self) -> set[int]:
        """That token, and any other special one that ends a call of a tool."""
        if "tool_calls" not in self.renderer.writes:
            return {self.end_token}
        call = self.renderer.text(QUESTION, CALL).rpartition(CALL["tool_calls"][0]["function"]["name"])[2].rstrip()
        last = self._tokens(call)[-1:]
        is_own = self.end_token not in self._tokens(call) and self.renderer.is_special(self.tokenizer.decode(last))
        return {self.end_token, *(last if is_own and not re.search("/|end", self.tokenizer.decode(last)) else ())}

    def _example(self, before: Sequence[Message], source: list[int], turn: Message) -> Example:
        """A turn is trained as the template writes it, after the very prompt that it will be asked with."""
        opening = self.renderer.text(before, ask=True)
        turn = self.renderer.with_thought_apart(turn)
        whole = self.renderer.text(before, turn)
        if whole.startswith(opening):
            ids = self._tokens(whole)
            # The opening may run into the answer's first word.
            ids = ids[len(source) :] if ids[: len(source)] == source else self._tokens(whole[len(opening) :])
        else:
            header, body = self._header_and_body(before, opening, whole, turn)
            thought = defused(turn.get("reasoning_content", ""), self.renderer.special)
            if tag := OPEN_THOUGHT.search(opening):
                body = _closed(body, tag, thought)
            elif thought and thought in body and header:  # The prompt would have closed the block, empty.
                source = self._tokens(header)
            ids = self._tokens(body)
        end = next((place for place, token in enumerate(ids) if token in self.end_tokens), None)
        return Example(source, [*ids, self.end_token] if end is None else ids[: end + 1])

    def _header_and_body(self, before: Sequence[Message], opening: str, whole: str, turn: Message) -> tuple[str, str]:
        """A finished turn's text, parted where it leaves the prompt. Without a header, the past is rewritten too."""
        lead = self.renderer.text(before, ANSWER).rpartition(ANSWER["content"])[0]
        header = common_start(opening, lead, whole)
        if len(opening) - len(header) > _LONGEST_PREFILL:
            return "", whole[len(common_start(lead, whole)) :]
        return header, whole[len(header) :]

    def _fitted(self, turns: Sequence[Message], most: int | None) -> tuple[list[Message], list[int]]:
        """The turns without the oldest exchanges, and then without the end of the last, until their tokens fit."""

        def tokens(own: Sequence[Message]) -> list[int]:
            return self._tokens(self.renderer.text(own, ask=True))

        kept = list(turns)
        if not most or len(ids := tokens(kept)) <= most:
            return kept, ids if most else tokens(kept)
        questions = [number for number, turn in enumerate(turns) if turn["role"] == "user"]
        shared = {name: turns[0][name] for name in ("tools", "today") if name in turns[0]}

        def since(start: int) -> list[Message]:
            first, *rest = [*turns[: questions[0]], *turns[start:]]
            return [first | shared, *rest]

        place = bisect_left(questions, True, 0, len(questions) - 1, key=lambda n: len(tokens(since(n))) <= most)
        kept = since(questions[place])
        while (excess := len(ids := tokens(kept)) - most) > 0:
            last = max(range(questions[0], len(kept)), key=lambda number: len(kept[number]["content"]))
            text = kept[last]["content"]
            if (length := len(self._tokens(text))) <= excess:
                raise InputError(f"The chat template and the system prompt leave none of the {most} input tokens.")
            if COLUMN_BREAK in text:
                text = with_shared_room(text, length - excess, lambda part: len(self._tokens(part)))
            else:
                text = text[: len(text) * (length - excess) // length]
            kept[last] = kept[last] | {"content": text}
        return kept, ids

    def _tokens(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)


def _closed(body: str, opened: re.Match[str], thought: str) -> str:
    """A finished turn as it goes on from a prompt that has opened a block of reasoning."""
    tag = opened[0].strip()
    if closing_of(tag) not in body:
        return f"{thought}\n{closing_of(tag)}\n\n{body.lstrip()}"
    rest = body.removeprefix(body.partition(tag)[0] + tag) if tag in body else body
    return rest if not thought or thought in rest else thought + rest
