"""An imported head that gives numbers. It can predict, but is neither trained nor scored here."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from registry.errors import InputError
from registry.tasks.base import Kind, Metric
from registry.tasks.prompted import PromptedModel
from registry.weights.tensor import Array


class Regression(Kind):
    """A number for each text, or several."""

    name = problem_type = "regression"
    metric = Metric("error", higher_is_better=False)
    card_answer = """f"{scores[0]['score']:.4g}\""""

    def probabilities_for(self, model: PromptedModel, texts: Sequence[str]) -> Array:
        numbers = model.encoded(texts).logits(model.runner).astype(float)
        # Unless it is told that a lone output is a number, `pipeline()` takes it for a logit.
        return numbers if model.runner.model.config.problem_type else np.exp(-np.logaddexp(0, -numbers))

    def predict(self, model: PromptedModel, texts: Sequence[str]) -> list[str]:
        return [", ".join(f"{value:.4g}" for value in row) for row in self.probabilities_for(model, texts).tolist()]

    def _refuse(self, *_: object) -> NoReturn:
        raise InputError("This head gives a number for a text. It can predict, but not be scored.")

    examples = measure = score = _refuse  # type: ignore[assignment]


KIND = Regression()
