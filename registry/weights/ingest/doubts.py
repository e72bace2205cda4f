"""Why a checkpoint that could be read may yet not be the model that its author had."""

from pathlib import Path
from typing import Any

from registry.errors import WeightsError, some
from registry.weights.ingest.checkpoint import is_adapter, left_behind
from registry.weights.ingest.draft import Draft
from registry.weights.ingest.source import Checkpoint

_LEAST_COSINE = 0.25
"""The cosine with its base below which a checkpoint is taken to be unrelated. A finetune's is usually over 0.99."""


def doubt_about(vector: Draft, folder: Path) -> str | None:
    """What keeps the vector of a folder from going live by itself, if anything does."""
    source = vector.source
    if vector.cosine < _LEAST_COSINE:
        return f"Its delta is implausibly large: its weights' cosine to the base's is {vector.cosine:.2f}."
    if lost := [*source.unplaced, *(name for name in left_behind(folder) if not name.endswith((".py", ".tiktoken")))]:
        return f"It also holds {some(lost, 3)}, which its model has no place for, so the vector leaves that out."
    if not is_adapter(folder):
        return None
    if source.adapter and (lacking := _lacking(source, folder)):
        return f"Its config adapts {some(lacking, 3)}, for which its file has no weights."
    changes = (name for name in vector.tensors if not name.endswith(("/A", "/B")))
    if not (any(changes) or any(a.whole().any() and b.whole().any() for _, a, b in source.lora.values())):
        return "It changes nothing: its update is zero, as in an adapter that was saved untrained."
    return None


def _lacking(source: Checkpoint, folder: Path) -> list[str]:
    """The modules that a LoRA's config names and its file lacks. Factors that the config does not name are refused."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import check_target_module_exists

    config: Any = LoraConfig.from_pretrained(str(folder))
    model = source.architecture.model
    layers = {name for name, _ in model.named_modules() if f"{name}.weight" in source.architecture.state}
    whole = {n for n in layers if any(f".{part}." in f".{n}." for part in config.modules_to_save or ())}
    lacking = {name for name in whole if f"{name}.weight" not in source.saved_whole}
    adapted = {name.removesuffix(".weight") for name in source.lora}
    if config.target_modules in (None, "all-linear") or not adapted <= layers:  # Fused experts have other names.
        return sorted(lacking)
    named = {name for name in layers if check_target_module_exists(config, name)} - whole
    if named and (unnamed := adapted - named):
        raise WeightsError(
            f"{folder} has factors for {some(sorted(unnamed), 3)}, which its config does not target, so PEFT would "
            "leave them out. Save the adapter with its own config."
        )
    return sorted(lacking | named - adapted)
