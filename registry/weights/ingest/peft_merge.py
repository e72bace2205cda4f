"""Adapters that are not plain LoRA, which PEFT itself merges into the base."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from registry.errors import WeightsError, gist, some
from registry.store.files import write_all
from registry.weights.architecture import quietly
from registry.weights.ingest.checkpoint import load_tensors
from registry.weights.ingest.source import Checkpoint
from registry.weights.tensor import NUMPY, Tensor


def merge_with_peft(source: Checkpoint, base: Checkpoint, target: Path) -> None:
    """Write the merged model into `target`. It is refused unless it gives what the adapter did."""
    import peft
    import torch

    cls = type(source.architecture.model)
    config = source.architecture.model.config
    try:
        with quietly(), torch.no_grad():
            rows = copy.deepcopy(config)
            rows.get_text_config().vocab_size = _vocabulary_size(base, config)
            model, loading = cls.from_pretrained(
                base.folder, config=rows, dtype=torch.float32, ignore_mismatched_sizes=True, output_loading_info=True
            )
            # Loading at the new size would leave the base's own rows to chance.
            if (wanted := getattr(config.get_text_config(), "vocab_size", None)) != _vocabulary_size(base, config):
                model.resize_token_embeddings(wanted, mean_resizing=False)
            adapted = peft.PeftModel.from_pretrained(model, source.folder).eval()
            kept = load_tensors(source.folder)
            unused = _unused(kept, adapted)
            # An adapter acts on its own module, but a merged update would reach everything tied to it.
            for module in adapted.modules():
                if (inner := getattr(module, "base_layer", None)) is not None and hasattr(inner, "weight"):
                    inner.weight = torch.nn.Parameter(inner.weight.clone())
            before = _probe(adapted.get_base_model())
            merged = adapted.merge_and_unload(safe_merge=True)
            after = _probe(merged)
            # What the adapter left alone goes back to the base's type, and so takes no space. The rest stays exact.
            dtype = getattr(torch, NUMPY[max(base.tensors.values(), key=lambda tensor: tensor.count).dtype].name)
            for parameter in merged.parameters():
                if torch.equal(narrow := parameter.data.to(dtype), parameter.data):
                    parameter.data = narrow
            merged.save_pretrained(
                target,
                save_original_format=source.architecture.converts(base.tensors) or not source.architecture.can_convert,
            )
    except Exception as error:  # Each PEFT method fails in its own way.
        raise WeightsError(f"PEFT cannot merge {source.folder} into the base: {gist(error)}") from None
    if unused:
        raise WeightsError(
            f"PEFT finds no place for {some(unused, 3)} of {source.folder}, and would leave them out. Load it with the "
            "releases that trained it, and add the merged model."
        )
    if unset := [name for name in loading["missing_keys"] if not any(key.endswith(name) for key in kept)]:
        raise WeightsError(f"Neither {source.folder} nor its base has the tensor {some(sorted(unset), 3)}.")
    if (before - after).norm() > 1e-3 * before.norm():
        raise WeightsError(f"Merging {source.folder} changes its output, so it has no vector. Add a merged model.")
    write_all(target, source.files)


def _unused(saved: Mapping[str, Tensor], adapted: Any) -> list[str]:
    """PEFT renames tensors as it loads them, and only warns of those that it cannot place. So values are looked for."""
    import torch

    loaded = defaultdict[int, list[torch.Tensor]](list)
    for tensor in (*adapted.parameters(), *adapted.buffers()):
        loaded[tensor.numel()].append(tensor.detach().flatten())

    def is_loaded(tensor: Tensor) -> bool:
        values = torch.from_numpy(tensor.whole().astype("float32")).flatten()
        return any(torch.equal(values, other.float()) for other in loaded[tensor.count])

    return [name for name, tensor in saved.items() if ".original_module." not in name and not is_loaded(tensor)]


def _probe(model: Any) -> Any:
    import torch

    if model.main_input_name != "input_ids":
        return torch.zeros(1)
    tokens = torch.tensor([[3, 4, 5, 6]])
    return model(input_ids=tokens, **({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}))[0]


def _vocabulary_size(base: Checkpoint, config: Any) -> int | None:
    own = base.architecture.model.config if base.architecture.model else config
    return getattr(own.get_text_config(), "vocab_size", None)
