"""A loaded model with the way in which its task asks it: prompt, template and lengths. It knows no kind of task."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from registry.errors import warn
from registry.values.manifest import TaskSpec

if TYPE_CHECKING:
    from registry.data.tables.messages import Message
    from registry.tasks.encoded import Encoded
    from registry.tasks.runner import Runner
    from registry.tasks.template import ChatTemplate

AS_THE_TOKENIZER_SAYS = 1 << 20
"""The `input_tokens` of an imported head, which reads as much of a text as `pipeline()` would."""


@dataclass(frozen=True)
class PromptedModel:
    """Turns texts and answers into a model's tokens. The labels of its `spec` are in the order of its outputs."""

    runner: "Runner"
    spec: TaskSpec

    @property
    def most_tokens(self) -> int:
        """How many tokens of a text the model reads."""
        most = self.spec.input_tokens
        most = min(most, self.runner.tokenizer.model_max_length) if most == AS_THE_TOKENIZER_SAYS else most
        return min(most, self.runner.head_tokens or most)

    @cached_property
    def template(self) -> "ChatTemplate | None":
        """The tokenizer's chat template, if it has one and the task uses it."""
        runner = self.runner
        if not (self.spec.chat_template and runner.tokenizer.chat_template and runner.is_decoder):
            return None
        from registry.tasks.template import ChatTemplate

        return ChatTemplate(runner.tokenizer, self.spec.prompt)

    def sources(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text as the model reads it: prompted, cut and tokenised."""
        if template := self.template:
            return [template.source([{"role": "user", "content": text}], self.most_tokens) for text in texts]
        return self.runner.sources(self.spec.prompt, texts, self.most_tokens)

    def encoded(self, texts: Sequence[str]) -> "Encoded":
        """The `sources` of some texts, ready for passes."""
        from registry.tasks.encoded import Encoded

        return Encoded.of(self.sources(texts))

    def targets(self, answers: Sequence[str], most: int | None = None) -> list[list[int]]:
        """Each answer as the tokens to give, up to the one that ends it."""
        if template := self.template:
            return [template.target(answer)[:most] for answer in answers]
        return self.runner.targets(self.spec.prompt, answers, most)

    @property
    def end_tokens(self) -> set[int]:
        """The tokens at which an answer stops. A finetune's own may be in its tokenizer or its template alone."""
        usual = self.runner.model.generation_config.eos_token_id
        ends = {*(usual if isinstance(usual, list) else [usual]), self.runner.tokenizer.eos_token_id}
        if template := self.template:
            ends |= template.end_tokens
        return ends - {None}

    def generate(self, sources: Sequence[list[int]], conversations: Sequence[Sequence["Message"]] = ()) -> list[str]:
        """A greedy answer to each source. The conversations that they were made from may offer tools."""
        self.runner.check_generative()
        written = self.runner.generate(sources, self.spec.target_tokens, self.end_tokens)
        decode = self.runner.tokenizer.decode
        ends = self.end_tokens
        answers: list[str] = []
        for source, ids, turns in zip(sources, written, conversations or [[{}]] * len(sources), strict=True):
            if reader := self.template and self.template.reader(source, turns):
                answers.append(reader.read(decode(ids), is_last=True).answer)
                if reader.is_broken:
                    warn("The model wrote a call of a tool that is not valid, or was cut short. It is left out.")
            else:
                answers.append(decode([token for token in ids if token not in ends], skip_special_tokens=True).strip())
        return answers
