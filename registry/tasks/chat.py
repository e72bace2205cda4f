"""Chat: the assistant's next turn, scored by the perplexity of its answers."""

from collections.abc import Sequence
from datetime import date

from registry.data.tables.conversations import Conversations
from registry.data.tables.messages import dated, turns_in
from registry.errors import InputError, warn
from registry.tasks.base import Row
from registry.tasks.examples import Example
from registry.tasks.perplexity import ScoredByPerplexity
from registry.tasks.prompted import PromptedModel
from registry.values.period import Period


class Chat(ScoredByPerplexity):
    """A row's `text` is a conversation, and its `summary` the last answer."""

    name = task_name = "chat"
    answer = "summary"
    cleaner = Conversations
    converses = True
    default_base = "HuggingFaceTB/SmolLM2-360M-Instruct"
    defaults = {"input_tokens": 1024, "target_tokens": 256}
    imported = {"input_tokens": 2048, "target_tokens": 512}

    def examples_of(self, model: PromptedModel, rows: Sequence[Row]) -> list[list[Example]]:
        """A conversation that the model cannot take has none, and is counted."""
        found: list[list[Example]] = []
        causes = []
        for row in rows:
            try:
                found.append(_examples_of(model, row))
            except InputError as error:
                found.append([])
                causes.append(error)
        if causes:
            warn(f"Set aside {len(causes)} of {len(rows)} conversations. {causes[0]}")
        return found

    def examples(self, model: PromptedModel, rows: Sequence[Row]) -> list[Example]:
        return super().examples(model, rows) or [example for row in rows for example in _examples_of(model, row)]

    def asked_on(self, text: str, day: date) -> str:
        return dated(text, day)

    def predict(self, model: PromptedModel, texts: Sequence[str]) -> list[str]:
        """A question is cut only if the model has no room for it."""
        if not (template := model.template):
            return model.generate(model.sources(list(map(_lone_question, texts))))
        context = model.runner.context_tokens
        room = context and max(context - model.spec.target_tokens, context // 2)
        conversations = list(map(turns_in, texts))
        return model.generate([template.source(turns, room) for turns in conversations], conversations)


def _examples_of(model: PromptedModel, row: Row) -> list[Example]:
    answer = turns_in(row["summary"], "assistant")
    if template := model.template:
        text = dated(row["text"], Period.parse(row["date"]).start) if "date" in row else row["text"]
        return template.examples([*turns_in(text), *answer], model.most_tokens, model.spec.target_tokens)
    if "tool_calls" in answer[0]:
        raise InputError("A call of a tool needs a chat template, and the base has none.")
    (source,) = model.sources([_lone_question(row["text"])])
    return [Example(source, model.targets([answer[0]["content"]], model.spec.target_tokens)[0])]


def _lone_question(text: str) -> str:
    turns = turns_in(text)
    if len(turns) > 1 or "tools" in turns[0]:
        raise InputError(
            "A conversation of several turns needs a chat template, and the base has none. "
            f"Choose an instruction-tuned one, such as {Chat.default_base}."
        )
    return str(turns[0]["content"])


KIND = Chat()
