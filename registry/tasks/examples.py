"""What a model reads and writes, as tokens."""

from typing import NamedTuple

GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
}
"""The settings of `generate` that give the likeliest token at each step, whatever a model's own config says."""


class Example(NamedTuple):
    """The tokens that a model reads, and what it should give."""

    source: list[int]
    target: list[int]
    weight: float = 1
    """The weight of the example's loss in training."""
    earlier_answers: tuple[int, ...] = ()
    """The places in the source that are scored as the target is, in a conversation."""

    @property
    def length(self) -> int:
        """The example's length in tokens."""
        return len(self.source) + len(self.target)

    @property
    def scored(self) -> tuple[int, ...]:
        """The places of all the tokens that its loss is taken on."""
        return (*self.earlier_answers, *range(len(self.source), self.length))

    @property
    def scored_count(self) -> int:
        """How many tokens its loss is taken on."""
        return len(self.earlier_answers) + len(self.target)
