"""Classification, scored by macro F1.

A model without a classification head gives the label that it finds likeliest. Unlike free generation,
this cannot answer with something that is no label.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from registry.errors import InputError, some
from registry.manifest import TaskSpec
from registry.tasks import Metric, Row
from registry.weights.tensor import Array

if TYPE_CHECKING:
    from registry.tasks.runner import Example, Runner

METRIC = Metric("macro_f1", higher_is_better=True)
ANSWER = "label"


def examples(runner: "Runner", spec: TaskSpec, rows: Sequence[Row]) -> list["Example"]:
    from registry.tasks.runner import Example

    answers = _answers(runner, spec)
    sources = runner.sources(spec.prompt, [row["text"] for row in rows], spec.input_tokens)
    return [Example(source, answers[gold]) for source, gold in zip(sources, _gold(spec.labels, rows), strict=True)]


def predict(runner: "Runner", spec: TaskSpec, texts: Sequence[str]) -> list[str]:
    labels = _labels(runner, spec)
    return [labels[number] for number in _choose(runner, spec, texts)]


def measure(runner: "Runner", spec: TaskSpec, rows: Sequence[Row]) -> Array:
    """For each label: rightly predicted, predicted, and true."""
    labels = _labels(runner, spec)
    one_hot = np.eye(len(labels), dtype=np.uint8)
    gold = one_hot[_gold(labels, rows)]
    predicted = one_hot[_choose(runner, spec, [row["text"] for row in rows])]
    return np.hstack([gold * predicted, predicted, gold])


def score(totals: Array) -> Array:
    """In percent, over the labels that are true or predicted at least once."""
    right, predicted, gold = np.split(totals, 3, axis=-1)
    seen = predicted + gold
    return np.asarray(100 * (2 * right / np.maximum(seen, 1)).sum(-1) / (seen > 0).sum(-1))


def _labels(runner: "Runner", spec: TaskSpec) -> Sequence[str]:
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


def _gold(labels: Sequence[str], rows: Sequence[Row]) -> list[int]:
    numbers = {label.lower(): number for number, label in enumerate(labels)}
    if unknown := {row["label"] for row in rows if row["label"].lower() not in numbers}:
        raise InputError(f"The data has the label {some(sorted(unknown))}, but the task has only {some(labels, 20)}.")
    return [numbers[row["label"].lower()] for row in rows]


def _answers(runner: "Runner", spec: TaskSpec) -> list[list[int]]:
    answers = runner.targets(spec.prompt, spec.labels)
    if alike := [label for label, answer in zip(spec.labels, answers, strict=True) if answers.count(answer) > 1]:
        raise InputError(f"The tokenizer cannot tell the labels {some(alike)} apart. Map them to words that it knows.")
    return answers


def _choose(runner: "Runner", spec: TaskSpec, texts: Sequence[str]) -> list[int]:
    from registry.tasks.likeliest import likeliest
    from registry.tasks.runner import batches

    if not runner.has_classifier:
        return likeliest(runner, runner.sources(spec.prompt, texts, spec.input_tokens), _answers(runner, spec))
    config = runner.model.config
    room = min(spec.input_tokens, getattr(config, "max_position_embeddings", spec.input_tokens))
    sources, chosen = runner.sources(spec.prompt, texts, room), [0] * len(texts)
    # A decoder's head finds the last token by the padding, so without a padding token it takes one text at a time.
    unpadded = getattr(config, "pad_token_id", None) is None
    for batch in [[n] for n in range(len(texts))] if unpadded else batches([len(source) for source in sources]):
        ids, mask = runner.padded([sources[number] for number in batch])
        for number, best in zip(batch, runner.model(input_ids=ids, attention_mask=mask).logits.argmax(-1), strict=True):
            chosen[number] = int(best)
    return chosen
