"""Language modelling, scored by perplexity for each token.

An encoder-decoder reads the start of a window and continues it: the paper's LM-adaptation objective.
A decoder-only model predicts the whole window. An encoder fills in some tokens that were masked.
"""

import math
import random
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from registry.tasks.base import Row
from registry.tasks.cutting import CHARACTERS_PER_TOKEN
from registry.tasks.examples import Example
from registry.tasks.perplexity import ScoredByPerplexity
from registry.tasks.prompted import PromptedModel

if TYPE_CHECKING:
    from registry.tasks.runner import Runner

_MASKED_SHARE = 0.15


class LanguageModelling(ScoredByPerplexity):
    """The text itself is the answer."""

    name = task_name = "lm"
    reads_the_end = for_encoders = True

    def examples_of(self, model: PromptedModel, rows: Sequence[Row]) -> list[list[Example]]:
        """Each window of each text."""
        runner = model.runner
        prompt = _prompt(model)
        size = model.spec.input_tokens + model.spec.target_tokens
        if runner.masked and runner.head_tokens:
            size = min(size, runner.head_tokens - len(runner.framed(prompt)))

        def windows(ids: list[int]) -> Iterator[Example]:
            for window in (ids[start : start + size] for start in range(0, len(ids), size)):
                if runner.masked:
                    yield _masked(runner, prompt, window)
                elif not runner.seq2seq:
                    yield Example(runner.framed(prompt), window)
                # A short window is divided in the same proportion as a full one.
                elif given := min(math.ceil(len(window) * model.spec.input_tokens / size), len(window) - 1):
                    yield Example(runner.framed(prompt + window[:given]), window[given:])

        return [list(windows(ids)) for ids in runner.tokens([row["text"] for row in rows])]

    def predict(self, model: PromptedModel, texts: Sequence[str]) -> list[str]:
        """A continuation of each text."""
        runner = model.runner
        spec = model.spec
        prompt = _prompt(model)
        ends = runner.tokens([text[-CHARACTERS_PER_TOKEN * spec.input_tokens :] for text in texts])
        return model.generate([runner.framed(prompt + ids[-spec.input_tokens :]) for ids in ends])


def continuation(model: PromptedModel, context: str, phrase: str) -> Example:
    """The example whose loss is that of a phrase after some text."""
    runner = model.runner
    given, whole = runner.tokens([context.rstrip(), context + phrase])
    target = whole[min(len(given), len(whole) - 1) :]
    shown = whole[: -len(target)][-model.spec.input_tokens :]
    if runner.is_decoder:
        return Example(runner.framed(_prompt(model)) + shown, target)
    hidden = [runner.mask_token] * len(target) if runner.masked else []
    return Example(runner.framed(_prompt(model) + shown + hidden), target)


def _prompt(model: PromptedModel) -> list[int]:
    return model.runner.own_tokens([model.spec.prompt.partition("{text}")[0].rstrip()])[0]


def _masked(runner: "Runner", prompt: list[int], window: list[int]) -> Example:
    """Which tokens are hidden follows from the window, so that every model is asked the same."""
    places = random.Random(str(window)).sample(range(len(window)), math.ceil(_MASKED_SHARE * len(window)))
    shown = prompt + [runner.mask_token if place in places else token for place, token in enumerate(window)]
    hidden = [token for token, seen in zip(prompt + window, shown, strict=True) if seen == runner.mask_token]
    return Example(runner.framed(shown), hidden)


KIND = LanguageModelling()
