"""Classification, scored by macro F1.

A model without a classification head gives the label that it finds likeliest. Unlike free generation,
this cannot answer with something that is no label.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from registry.errors import InputError, some, warn
from registry.tables.cells import same_label
from registry.tasks import Metric, Row
from registry.values.manifest import TaskSpec
from registry.weights.tensor import Array

if TYPE_CHECKING:
    from registry.tasks.runner import Example, Runner

METRIC = Metric("macro_f1", higher_is_better=True)
ANSWER = "label"


def examples(runner: "Runner", spec: TaskSpec, rows: Sequence[Row]) -> list["Example"]:
    """Each text with its label: as tokens, or for a head, as the number of its output."""
    from registry.tasks.runner import Example

    labels = labels_of(runner, spec)
    answers = [[number] for number in range(len(labels))] if runner.has_classifier else _answers(runner, spec)
    sources = _sources(runner, spec, [row["text"] for row in rows])
    return [Example(source, answers[gold]) for source, gold in zip(sources, numbered(labels, rows), strict=True)]


def predict(runner: "Runner", spec: TaskSpec, texts: Sequence[str]) -> list[str]:
    """The likeliest label for each text. Other heads give their number, or all labels over one half."""
    if not runner.has_classifier and not spec.labels:
        warn("The vector records no labels, so it answers freely. To choose among some, add it again with --labels.")
        return runner.generate(_sources(runner, spec, texts), spec.target_tokens)
    labels = labels_of(runner, spec)
    if runner.picks_one_label:
        return [labels[number] for number in _choose(runner, spec, texts)]
    rows = probabilities(runner, spec, texts).tolist()
    if runner.model.config.problem_type == "regression" or len(labels) == 1:
        return [", ".join(f"{value:.4g}" for value in row) for row in rows]
    return [", ".join(sorted(label for label, p in zip(labels, row, strict=True) if p > 0.5)) for row in rows]


def probabilities(runner: "Runner", spec: TaskSpec, texts: Sequence[str]) -> Array:
    """For each text, a row with what transformers' `pipeline` gives for each label."""
    if runner.picks_one_label:
        return np.asarray(np.exp(log_probabilities(runner, spec, texts)))
    logits = runner.classify(_sources(runner, spec, texts)).double()
    return np.asarray((logits if runner.model.config.problem_type == "regression" else logits.sigmoid()).cpu().numpy())


def check_picks_one_label(runner: "Runner") -> None:
    """Macro F1 and estimates of accuracy are for models that give each text one label."""
    if not runner.picks_one_label:
        raise InputError("This head gives a number or several labels for a text. It can predict, but not be scored.")


def log_probabilities(runner: "Runner", spec: TaskSpec, texts: Sequence[str]) -> Array:
    """For each text, a row with the logarithm of each label's probability."""
    from registry.tasks.likeliest import likelihoods

    check_picks_one_label(runner)
    sources = _sources(runner, spec, texts)
    scores = runner.classify(sources) if runner.has_classifier else likelihoods(runner, sources, _answers(runner, spec))
    return np.asarray(scores.double().log_softmax(-1).cpu().numpy())


def measure(runner: "Runner", spec: TaskSpec, rows: Sequence[Row]) -> Array:
    """The `tally` of the model's answers."""
    labels = labels_of(runner, spec)
    return tally(numbered(labels, rows), _choose(runner, spec, [row["text"] for row in rows]), len(labels))


def tally(gold: Sequence[int], predicted: Sequence[int], labels: int) -> Array:
    """For each row and label: whether it was rightly predicted, predicted, and true."""
    true, said = (np.eye(labels, dtype=np.uint8)[list(numbers)] for numbers in (gold, predicted))
    return np.hstack([true * said, said, true])


def commonest(counts: Array, label: int | None = None) -> Array:
    """The tally of always giving one label, by default the commonest, on the rows of another tally."""
    true = np.split(counts, 3, axis=-1)[2]
    always = int(true.sum(0).argmax()) if label is None else label
    return tally(true.argmax(1).tolist(), [always] * len(true), true.shape[1])


def score(totals: Array) -> Array:
    """In percent, over the labels that are true or predicted at least once."""
    right, predicted, gold = np.split(totals, 3, axis=-1)
    seen = predicted + gold
    return np.asarray(100 * (2 * right / np.maximum(seen, 1)).sum(-1) / (seen > 0).sum(-1))


def labels_of(runner: "Runner", spec: TaskSpec) -> Sequence[str]:
    """The labels that the model can give, in the order of its outputs."""
    if not runner.has_classifier:
        if len(spec.labels) < 2:
            raise InputError("The vector records no labels. Add it again with --labels A,B.")
        return spec.labels
    own = [str(label) for _, label in sorted(runner.model.config.id2label.items())]
    if not spec.labels or {label.lower() for label in own} == {label.lower() for label in spec.labels}:
        return own
    if len(spec.labels) != len(own):
        raise InputError(f"The vector records {len(spec.labels)} labels, but its head has {len(own)} outputs.")
    return spec.labels


def numbered(labels: Sequence[str], rows: Sequence[Row]) -> list[int]:
    """The place of each row's label among the labels, whatever its case."""
    numbers = {same_label(label): number for number, label in enumerate(labels)}
    if unknown := {row["label"] for row in rows if same_label(row["label"]) not in numbers}:
        raise InputError(f"The data has the label {some(sorted(unknown))}, but the task has only {some(labels, 20)}.")
    return [numbers[same_label(row["label"])] for row in rows]


def _answers(runner: "Runner", spec: TaskSpec) -> list[list[int]]:
    answers = runner.targets(spec.prompt, spec.labels)
    if alike := [label for label, answer in zip(spec.labels, answers, strict=True) if answers.count(answer) > 1]:
        raise InputError(f"The tokenizer cannot tell the labels {some(alike)} apart. Map them to words that it knows.")
    return answers


def _sources(runner: "Runner", spec: TaskSpec, texts: Sequence[str]) -> list[list[int]]:
    return runner.sources(spec.prompt, texts, min(spec.input_tokens, runner.head_tokens or spec.input_tokens))


def _choose(runner: "Runner", spec: TaskSpec, texts: Sequence[str]) -> list[int]:
    from registry.tasks.likeliest import likeliest

    check_picks_one_label(runner)
    sources = _sources(runner, spec, texts)
    if not runner.has_classifier:
        return likeliest(runner, sources, _answers(runner, spec))
    return runner.classify(sources).argmax(-1).tolist()
