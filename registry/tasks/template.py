"""A tokenizer's chat template, as the tokens to read and the tokens to answer with."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from registry.errors import InputError, gist
from registry.tables.conversations import Message, defused, pattern_of, prompted
from registry.tables.fields import COLUMN_BREAK
from registry.tasks.cutting import with_shared_room
from registry.tasks.examples import Example

_QUESTION = ({"role": "user", "content": "a"},)


class ChatTemplate:
    """Turns conversations into tokens, as `apply_chat_template` does. `prompt` is the task's own."""

    def __init__(self, tokenizer: Any, prompt: str = "") -> None:
        self.tokenizer = tokenizer
        self.prompt = prompt

    def source(self, turns: Sequence[Message], most: int | None = None) -> list[int]:
        """The tokens that ask for the next answer, and at most this many."""
        return self._tokens(self._rendered(self._fitted(turns, most), ask=True))

    def target(self, answer: str, turns: Sequence[Message] = _QUESTION) -> list[int]:
        """The tokens of the answer to some turns, up to the one that ends it."""
        opening = self._rendered(turns, ask=True)
        whole = self._rendered(turns, answer=answer)
        source = self._tokens(opening)
        ids = self._tokens(whole)
        if ids[: len(source)] == source:
            ids = ids[len(source) :]
        else:  # The opening runs into the answer's first word, or has more than a finished turn, as for thinking.
            ids = self._tokens(whole[len(opening) :] if whole.startswith(opening) else defused(answer, self._special))
        return [*(ids[: ids.index(self.end_token)] if self.end_token in ids else ids), self.end_token]

    def examples(self, turns: Sequence[Message], most_read: int, most_written: int) -> list[Example]:
        """What teaches each of the assistant's turns. It is one example, unless the template rewrites the past."""
        examples: list[Example] = []
        for number, turn in enumerate(turns):
            if turn["role"] != "assistant" or not any(earlier["role"] == "user" for earlier in turns[:number]):
                continue
            before = self._fitted(turns[:number], most_read)
            example = Example(self.source(before), self.target(turn["content"], before)[:most_written])
            if examples and example.source[: examples[-1].length] == examples[-1].source + examples[-1].target:
                example = example._replace(earlier_answers=examples.pop().scored)
            examples.append(example)
        return examples

    @cached_property
    def end_token(self) -> int:
        """The special token that the template puts after an answer, or else the end-of-text token."""
        after = self._rendered(_QUESTION, answer="answer").rpartition("answer")[2]
        ending = self._special and self._special.search(after)
        token = self.tokenizer.convert_tokens_to_ids(ending[0]) if ending else self.tokenizer.eos_token_id
        if token is None:
            raise InputError("The tokenizer has no end-of-text token, so the model cannot end an answer.")
        return int(token)

    def _fitted(self, turns: Sequence[Message], most: int | None) -> list[Message]:
        """The turns without the oldest exchanges, and then without the end of the question, until they fit."""
        kept = list(turns)
        while most and (excess := len(self._tokens(self._rendered(kept, ask=True))) - most) > 0:
            questions = [number for number, turn in enumerate(kept) if turn["role"] == "user"]
            if len(questions) > 1:
                del kept[questions[0] : questions[1]]
                continue
            text = kept[-1]["content"]
            length = len(self._tokens(text))
            if length <= excess:
                raise InputError(f"The chat template and the system prompt leave none of the {most} input tokens.")
            if COLUMN_BREAK in text:
                text = with_shared_room(text, length - excess, lambda part: len(self._tokens(part)))
            else:
                text = text[: len(text) * (length - excess) // length]
            kept[-1] = kept[-1] | {"content": text}
        return kept

    def _rendered(self, turns: Sequence[Message], ask: bool = False, answer: str | None = None) -> str:
        contents = (defused(turn["content"].replace(COLUMN_BREAK, "\n"), self._special) for turn in turns)
        messages = [turn | {"content": content} for turn, content in zip(turns, contents, strict=True)]
        messages = prompted(messages, self.prompt)
        if answer is not None:
            messages.append({"role": "assistant", "content": defused(answer, self._special)})
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=ask))
        except TemplateError as error:
            roles = ", ".join(message["role"] for message in messages)
            raise InputError(f"The model's chat template refuses the turns {roles:.200}: {gist(error)}") from None

    def _tokens(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    @cached_property
    def _special(self) -> re.Pattern[str] | None:
        spelled = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        return pattern_of(spelled - {self.tokenizer.unk_token})
