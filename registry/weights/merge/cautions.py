"""What can be merged, but may surprise: files that differ among the terms, and a delta that rounding swallows."""

import json
from itertools import islice

import numpy as np

from registry.errors import WeightsError, warn
from registry.weights.merge.layout import Merge, Part
from registry.weights.merge.sums import Sum
from registry.weights.tensor import NUMPY

NOTABLE_LOSS = 0.05
_PROMPTING = ("chat_template", "eos_token", "bos_token")


def check_files(merge: Merge) -> None:
    """Check that the terms' files agree, since only the leading term's reach the model."""
    if difference := differing_conventions(merge):
        warn(f"{difference} The model has that of the first.")


def differing_conventions(merge: Merge) -> str | None:
    """How two terms differ in their chat template or end tokens, if any do."""
    for part in merge.leads:
        if part.manifest.files == merge.lead.manifest.files:
            continue
        ours = _conventions(merge.lead)
        theirs = _conventions(part)
        if ours.pop("problem_type") != theirs.pop("problem_type"):
            raise WeightsError(f"{merge.lead.label} and {part.label} cannot be mixed: their problem_type differs.")
        differing = sorted(name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name))
        if differing and part.manifest.vocabulary:
            what = differing[0].removesuffix(".jinja").replace("_", " ")
            return f"{merge.lead.label} and {part.label} differ in their {what}."
    return None


def check_rounding(merge: Merge) -> None:
    """Warn if much of the change from the base is lost in a 16-bit type."""
    if (share := rounding_loss(merge)) > NOTABLE_LOSS:
        warn(
            f"Rounding to {NUMPY[merge.dtype].name} changes the delta by about {share:.0%}. "
            "To keep all of it, ask for the dtype float32."
        )


def rounding_loss(merge: Merge) -> float:
    """By what share a 16-bit type changes the delta, in a sample of some tensors."""
    own = merge.dtype
    stored = merge.lead.manifest.stored
    # A loaded model has one type, so that of the others also rounds a tensor that is stored wider.
    wider = {name for name, tensor in stored.items() if tensor.dtype == "F32" != own}
    narrow = (t for t in merge.tensors.values() if t.dtype in ("BF16", "F16") or t.name in wider)
    summed = (t for t in narrow if (t.dense or t.updates or t.name in wider) and t.count)
    lost = change = 0.0
    for total in islice(summed, 0, 40, 5):
        if (base := merge.lead.model.base_tensor(total.name)) and base.shape == total.shape:
            exact = Sum(total.name, "F32", total.pivot, total.dense, total.updates).chunk(0).astype(np.float32)
            rounded = exact.astype(NUMPY[own if total.dtype == "F32" else total.dtype]).astype(np.float32)
            lost += float(np.square(rounded - exact).sum())
            change += float(np.square(exact - base.chunk(0).astype(np.float32)).sum())
    return float(np.sqrt(lost / change)) if change else 0.0


def _conventions(part: Part) -> dict[str, object]:
    files = part.manifest.files

    def fields(name: str) -> dict[str, object]:
        return json.loads(part.model.file(name)) if name in files else {}

    found: dict[str, object] = {
        name: part.model.file(name).decode(errors="replace") for name in files if "template" in name
    }
    for name, value in fields("tokenizer_config.json").items():
        if name in _PROMPTING and value:
            value = value.get("content") if isinstance(value, dict) else value
            found.setdefault(f"{name}.jinja" if name == "chat_template" else name, value)
    return found | {"problem_type": fields("config.json").get("problem_type") == "multi_label_classification"}
