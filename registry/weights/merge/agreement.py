"""Whether two vectors describe the same model, so that a sum of them has a meaning."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from registry.errors import some
from registry.values.labels import LabelMap, same_label
from registry.values.manifest import Manifest, TaskSpec
from registry.weights.merge.heads import labels_of, output_tensors

# A manifest's settings are part of its id, so what was learnt to be harmless since is passed over here.
_HARMLESS = re.compile(
    r"aux_loss|_loss_(coef|weight)|z_loss|jitter|label_smoothing|pretraining_tp|^unsloth|^num_labels$|_implementation"
    r"|^use_flash|^do_sample$|^temperature$|^top_[kp]$|^sentence_transformers$|^label2id$"
)
_UNCHANGED = LabelMap()
_SYNONYMS = {"swish": "silu", "gelu_pytorch_tanh": "gelu_new"}


def disagreement(first: Manifest, second: Manifest, changes: LabelMap = _UNCHANGED) -> str | None:
    """Why two vectors of one task cannot be mixed, if they cannot."""
    if lone := {*first.weights, *first.ties} ^ {*second.weights, *second.ties}:
        return f"only one has the tensor {some(sorted(lone), 3)}. Their heads differ."
    one, other = (changes.present(labels_of(manifest)) for manifest in (first, second))
    if not _match_by_name(one, other):
        return f"their labels differ: {some(one, 12)}; and {some(other, 12)}."
    outputs = output_tensors(first)
    if reshaped := [
        n for n, w in first.weights.items() if w.shape != second.weights.get(n, w).shape and n not in outputs
    ]:
        return f"their labels or vocabularies differ, in {some(reshaped, 3)}."
    if first.vocabulary and second.vocabulary and first.vocabulary != second.vocabulary:
        return "their tokenizers' vocabularies differ."
    if differences := differing_settings(first.settings, second.settings):
        return f"their configs differ in {some(differences, 3)}."
    if modules := sorted({name for name, _ in _modules(first) ^ _modules(second)}):
        return f"their sentence-transformers modules differ, in {some(modules)}."
    if not same_task(first.task, second.task):
        tasks = [dict(manifest.task or {"kind": None}) for manifest in (first, second)]
        return f"their tasks differ in {some(differing_settings(*tasks))}. Add one again with the other's settings."
    return None


def same_task(first: TaskSpec | None, second: TaskSpec | None) -> bool:
    """Whether two tasks are one, whatever their labels."""
    one, other = (task and task.model_dump(exclude={"labels"}) for task in (first, second))
    return one == other


def differing_settings(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """The settings in which two configs differ, apart from their labels.

    A setting that only one side has comes from another release of transformers, and is let pass.
    """
    return [f"{key} ({one!r:.80} and {other!r:.80})" for key, one, other in _differences(first, second, "")]


def _differences(first: Mapping[str, Any], second: Mapping[str, Any], path: str) -> Iterator[tuple[str, Any, Any]]:
    # The parameters of rotary positions have no defaults filled in, so there a lone one counts.
    keys = (first.keys() | second.keys()) - {"type"} if "rope_type" in first else first.keys() & second.keys()
    for key in sorted(key for key in keys - {"id2label"} if not _HARMLESS.search(key)):
        one, other = (_SYNONYMS.get(v, v) if isinstance(v, str) else v for v in (first.get(key), second.get(key)))
        if isinstance(one, dict) and isinstance(other, dict):
            yield from _differences(one, other, f"{path}{key}.")
        elif one != other:
            yield path + key, one, other


def _match_by_name(first: Sequence[str], second: Sequence[str]) -> bool:
    """Heads need a label in common. Numbered ones say nothing of what they mean, so there all must be the same."""
    one, other = (set(map(same_label, labels)) for labels in (first, second))
    numbered = all(re.fullmatch(r"label_\d+", label) for label in one | other)
    return one == other or not (one and other) or (bool(one & other) and not numbered)


def _modules(manifest: Manifest) -> set[tuple[str, str]]:
    return {(name, file.meaning) for name, file in manifest.files.items() if name.endswith("/config.json")}
