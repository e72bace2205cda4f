"""Chat: the assistant's next turn, scored by the perplexity of its answers."""

from collections.abc import Sequence

from registry.errors import InputError
from registry.tables.conversations import Conversations, turns_in
from registry.tasks.base import Row
from registry.tasks.examples import Example
from registry.tasks.perplexity import ScoredByPerplexity
from registry.tasks.prompted import PromptedModel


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
        if not (template := model.template):
            sources = model.sources([_lone_question(row["text"]) for row in rows])
            targets = model.targets([row["summary"] for row in rows], model.spec.target_tokens)
            return [[Example(source, target)] for source, target in zip(sources, targets, strict=True)]
        conversations = ([*turns_in(row["text"]), {"role": "assistant", "content": row["summary"]}] for row in rows)
        return [template.examples(turns, model.most_tokens, model.spec.target_tokens) for turns in conversations]

    def predict(self, model: PromptedModel, texts: Sequence[str]) -> list[str]:
        """A question is cut only if the model has no room for it."""
        if not (template := model.template):
            return model.generate(model.sources(list(map(_lone_question, texts))))
        context = model.runner.context_tokens
        room = context and max(context - model.spec.target_tokens, context // 2)
        return model.generate([template.source(turns_in(text), room) for text in texts])


def _lone_question(text: str) -> str:
    turns = turns_in(text)
    if len(turns) > 1:
        raise InputError(
            "A conversation of several turns needs a chat template, and the base has none. "
            f"Choose an instruction-tuned one, such as {Chat.default_base}."
        )
    return turns[0]["content"]


KIND = Chat()
