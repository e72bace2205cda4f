"""Write a merge of LoRA vectors as one PEFT adapter."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from registry.errors import InputError, WeightsError
from registry.weights.layouts import MODEL_CONFIG, is_saved_whole, module_folder
from registry.weights.merge.export import config_of, write_files, write_modules
from registry.weights.merge.layout import Merge
from registry.weights.merge.sums import Sum
from registry.weights.tensor import Array, InMemory, Tensor
from registry.weights.tensorfile import write_tensors

_PREFIX = "base_model.model."


class AdapterSummary(NamedTuple):
    """The rank of an adapter that was written."""

    rank: int
    error: float
    """What truncation lost, as a share of the update's Frobenius norm."""


def write_adapter(merge: Merge, folder: Path, max_rank: int | None = None) -> AdapterSummary:
    """Write a merge as an adapter, of at most `max_rank`."""
    if max_rank is not None and max_rank < 1:
        raise InputError(f"The largest rank is {max_rank}; it must be at least 1.")
    for part in (merge.lead, *merge.parts):
        if not part.manifest.adapter:
            raise WeightsError(
                f"{part.label} is a dense vector, not LoRA, so the sum is no adapter. Save the model or the delta."
            )
    origins = [part.manifest.adapter for part in (merge.lead, *merge.parts) if part.manifest.adapter]
    saved = sorted({name for origin in origins for name in origin.modules_to_save})
    everything = {**merge.tensors, **{alias: merge.tensors[source] for alias, source in merge.ties.items()}}
    saved = [module for module in saved if any(is_saved_whole(name, [module]) for name in everything)]
    tensors: dict[str, Tensor] = {_PREFIX + n: t for n, t in everything.items() if is_saved_whole(n, saved)}
    rest = {
        name: total
        for name, total in merge.tensors.items()
        if _PREFIX + name not in tensors and not module_folder(name)
    }
    # PEFT needs a target even when the terms cancel, so the leading term's targets always stay.
    adapted = [(name, weight) for name, weight in merge.lead.manifest.weights.items() if name in rest]
    adapted += [(name, u.model.manifest.weights[u.name]) for name, total in rest.items() for u in total.updates]
    kinds = {name: weight.lora.module for name, weight in adapted if weight.lora}
    factors = {name: _truncated(rest[name], max_rank) for name in kinds}
    rank = max((left.shape[1] for left, _, _, _ in factors.values()), default=1)
    targets = {name.removesuffix(".weight") for name in kinds}

    for name, (left, right, _, _) in factors.items():
        # One rank throughout, padded with zeros: servers such as vLLM ignore `rank_pattern`.
        spare = rank - left.shape[1]
        left = np.pad(left, ((0, 0), (0, spare)))
        right = np.pad(right, ((0, spare), (0, 0)))
        pair = (right, left) if kinds[name] == "linear" else (left.T, right.T)
        for side, factor in zip("AB", pair, strict=True):
            suffix = f"lora_embedding_{side}" if kinds[name] == "embedding" else f"lora_{side}.weight"
            tensors[f"{_PREFIX}{name.removesuffix('weight')}{suffix}"] = InMemory(np.ascontiguousarray(factor))
    for name in merge.changed_densely() & rest.keys():
        module, _, leaf = name.rpartition(".")
        key = f"{module}.base_layer.{leaf}" if module in targets else name
        tensors[_PREFIX + key] = Sum(name, rest[name].dtype, rest[name].pivot, rest[name].dense)

    write_files(merge.lead.model, folder)
    (folder / "config.json").unlink()
    (folder / MODEL_CONFIG).write_text(json.dumps(config_of(merge), indent=2) + "\n")
    write_modules(merge, folder)
    write_tensors(folder / "adapter_model.safetensors", tensors)
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": origins[0].base_model,
        "revision": origins[0].revision,
        "task_type": origins[0].task_type,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": sorted({re.sub(r".*\.experts\.\d+\.", "", target) for target in targets}),
        "fan_in_fan_out": "conv1d" in kinds.values(),
        "bias": "all" if any(key.endswith(".bias") and not is_saved_whole(key, saved) for key in tensors) else "none",
        "modules_to_save": saved or None,
        "inference_mode": True,
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
    lost, total = (sum(factor[column] for factor in factors.values()) for column in (2, 3))
    return AdapterSummary(rank, float(np.sqrt(lost / total)) if total else 0.0)


def _truncated(total: Sum, max_rank: int | None) -> tuple[Array, Array, float, float]:
    """Factors of at most that rank, the squared norm that this loses, and the squared norm of the whole."""
    if not total.updates:
        return np.zeros((total.shape[0], 1), np.float32), np.zeros((1, total.shape[1]), np.float32), 0.0, 0.0
    left, right = total.factors()
    if max_rank is None:
        return left, right, 0.0, 0.0
    (q_left, r_left), (q_right, r_right) = (np.linalg.qr(side.astype(np.float64)) for side in (left, right.T))
    u, singular, vt = np.linalg.svd(r_left @ r_right.T, full_matrices=False)
    if left.shape[1] > max_rank:
        left = (q_left @ u[:, :max_rank] * singular[:max_rank]).astype(np.float32)
        right = (vt[:max_rank] @ q_right.T).astype(np.float32)
    return left, right, float(np.sum(singular[max_rank:] ** 2)), float(np.sum(singular**2))
