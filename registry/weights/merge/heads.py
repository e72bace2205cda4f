"""Classification heads, whose rows are matched by the names of their labels."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from registry.values.documents import digest
from registry.values.labels import Blend, LabelMap, same_label
from registry.values.manifest import Manifest, Stored
from registry.weights.reader import StoredModel, Verified
from registry.weights.tensor import Array

_OUTPUT = re.compile(
    r"(?!.*\.(layers?|h|block)\.\d+\.)(.*\.)?(classifier(\.\w+)?|score|out_proj|logits_proj|summary)\.(weight|bias)"
)


def output_tensors(manifest: Manifest) -> list[str]:
    """The weight and the bias that have a row for each label."""
    rows = (len(manifest.head_labels),)
    found = [name for name, weight in manifest.weights.items() if _OUTPUT.fullmatch(name) and weight.shape[:1] == rows]
    return [name for name in found if ".dense." not in name]


def labels_of(manifest: Manifest) -> tuple[str, ...]:
    """What a vector can answer: its head's labels, or those that it writes as words."""
    return manifest.head_labels if output_tensors(manifest) or not manifest.task else manifest.task.labels


def relabelled(rows: Array, labels: Sequence[str], changes: LabelMap, constant: bool) -> dict[str, Array]:
    """A head's rows, or its logits, by each label's `same_label` as it is now.

    With `constant`, they are biases or logits, to which a merged label's shift is added.
    """
    members: dict[str, list[int]] = {}
    for number, label in enumerate(labels):
        if not changes.is_retired(label):
            members.setdefault(changes.name(label), []).append(number)
    found = {same_label(name): rows[numbers[0]] for name, numbers in members.items()}
    for name, numbers in members.items():
        if len(numbers) == 1:
            continue
        keys = [same_label(labels[number]) for number in numbers]
        blend = next((own for own in changes.blends.values() if own.by_label.keys() == set(keys)), even_blend(keys))
        weights = np.array([blend.by_label[key] for key in keys])
        others = np.delete(rows, numbers, 0)
        rest = others.mean(0) if len(others) else 0
        found[same_label(name)] = weights @ (rows[numbers] - rest) + rest + (blend.shift if constant else 0)
    return found


def even_blend(labels: Sequence[str]) -> Blend:
    """The blend that is exact where the labels' logits are equal."""
    return Blend(weights=dict.fromkeys(labels, 1 / len(labels)), shift=float(np.log(len(labels))))


class HeadTerm(NamedTuple):
    """One vector's output tensor, with its weight in a sum."""

    weight: float
    tensor: Verified
    model: StoredModel


class MixedHead(Verified):
    """The weighted mean of some heads, with a row for each of these labels."""

    def __init__(self, terms: Sequence[HeadTerm], labels: Sequence[str], changes: LabelMap) -> None:
        self._terms = terms
        self._labels = labels
        self._changes = changes
        self.dtype = "F32"
        self.shape = (len(labels), *terms[0].tensor.shape[1:])
        recipe = [(t.weight, t.tensor.stored.sha256, t.model.manifest.head_labels) for t in terms]
        self.stored = Stored(
            dtype="F32", shape=self.shape, sha256=digest([recipe, labels, changes.model_dump()]), check=0
        )

    def chunk(self, index: int, slot: str = "read") -> Array:
        return self._values[self.extent(index)]

    def check_hash(self) -> None:
        for term in self._terms:
            term.tensor.check_hash()

    @cached_property
    def _values(self) -> Array:
        heads = [
            relabelled(
                t.tensor.whole().astype(float), t.model.manifest.head_labels, self._changes, len(self.shape) == 1
            )
            for t in self._terms
        ]
        weights = np.array([term.weight for term in self._terms]).reshape(-1, *[1] * (len(self.shape) - 1))
        return mixed(heads, weights, self._labels, is_softmax(self._terms[0].model)).astype(np.float32).reshape(-1)


def mixed(heads: Sequence[Mapping[str, Array]], weights: Array, labels: Sequence[str], softmax: bool) -> Array:
    """Each label's row, or its logits, mixed among the heads that have that label.

    A softmax ignores what is added to all of a head's rows. So that a row which few heads have stays comparable with
    the rest, it is measured from the mean of the rows that all of them have.
    """

    def mean(values: Sequence[Array], shares: Array) -> Array:
        return np.asarray((np.array(values) * shares).sum(0) / shares.sum(0))

    shared = sorted(set.intersection(*map(set, heads))) if softmax else []
    nothing = np.zeros_like(next(row for head in heads for row in head.values()))
    levels = [np.mean([head[key] for key in shared], 0) if shared else nothing for head in heads]
    rows = []
    for key in map(same_label, labels):
        having = [number for number, head in enumerate(heads) if key in head]
        shares = weights if len(having) == len(heads) else np.abs(weights[having])
        rows.append(mean([heads[number][key] - levels[number] for number in having], shares))
    return np.asarray(rows + mean(levels, weights))


def is_softmax(model: StoredModel) -> bool:
    """Whether a head gives one label for each text."""
    config = json.loads(model.file("config.json")) if "config.json" in model.manifest.files else {}
    return config.get("problem_type") in (None, "single_label_classification")
