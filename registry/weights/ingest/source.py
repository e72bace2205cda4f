"""A checkpoint or adapter, read into the one form that is stored: tensors under the model's own names."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from registry.errors import WeightsError, some
from registry.store.files import write_all
from registry.values.documents import parse_json
from registry.values.manifest import AdapterOrigin, LowRank
from registry.weights.architecture import Architecture, architecture_of, quietly
from registry.weights.ingest.checkpoint import is_adapter, load_files, load_tensors
from registry.weights.tensor import FLOATS, InMemory, Tensor
from registry.weights.tensorfile import quantised


@dataclass
class Checkpoint:
    """A checkpoint that was read: its architecture, files and tensors."""

    folder: Path
    architecture: Architecture
    files: dict[str, bytes]
    tensors: dict[str, Tensor]
    """A tied tensor is here under its first name, and also under any other that was saved."""
    lora: dict[str, tuple[LowRank, Tensor, Tensor]] = field(default_factory=dict)
    adapter: AdapterOrigin | None = None
    saved_whole: set[str] = field(default_factory=set)
    """The tensors that an adapter's file has in full."""
    unplaced: list[str] = field(default_factory=list)
    """The tensors of the file that the model has no place for."""

    @property
    def config(self) -> dict[str, Any]:
        """The checkpoint's `config.json`."""
        return config_in(self.files, self.folder)

    def set_config(self, config: dict[str, Any]) -> None:
        """Replace the checkpoint's config, and with that its architecture."""
        self.files["config.json"] = json.dumps(config, indent=2).encode()
        self.architecture = architecture_of(config)


def config_in(files: dict[str, bytes], folder: Path) -> dict[str, Any]:
    """The config among a checkpoint's files, or an empty one."""
    return parse_json(files["config.json"], folder / "config.json") if "config.json" in files else {}


def read_full(folder: Path, base: Checkpoint | None = None) -> Checkpoint:
    """Read a finetune of `base`, or without it, a base."""
    if is_adapter(folder) and not base:
        raise WeightsError(f"{folder} is an adapter, so it cannot be a base. Name the model that it adapts.")
    saved = load_tensors(folder)
    files = load_files(folder, base.files if base else None, modules=bool(base))
    config = config_in(files, folder)
    if config.get("quantization_config"):
        raise quantised(f"The config of {folder} has a quantization_config")
    if base and (wrapped := [name for name in saved if re.search(r"\.(lora_(embedding_)?[AB]|base_layer)\b", name)]):
        raise WeightsError(
            f"{folder} is the state of a PEFT model, with {some(wrapped, 1)}, and transformers would load it without "
            "its adapter. Save it with PEFT's `save_pretrained`, or after `merge_and_unload`."
        )
    architecture = architecture_of(config)
    names = architecture.unwrapped(saved, base.tensors if base else ())
    if not any(map(architecture.knows, names.values())) and not (base and base.architecture.model):
        architecture = Architecture(None, config)

    for old in [old for old, name in names.items() if architecture.is_fused(name)]:
        parts = _split(architecture, names.pop(old), saved.pop(old))
        saved |= parts
        names |= {name: name for name in parts}

    tensors: dict[str, Tensor] = {}
    unused = []
    for old, name in names.items():
        kept, target = architecture.place(name)
        if (expected := architecture.state.get(target)) is not None:
            if expected.is_floating_point() and saved[old].dtype not in FLOATS:
                raise quantised(f"The tensor {old!r} of {folder} has the type {saved[old].dtype}")
            if kept == target and saved[old].shape != tuple(expected.shape):
                check_not_empty({old: saved[old]}, folder)
                raise WeightsError(
                    f"The tensor {old!r} of {folder} has the shape {saved[old].shape}, but its config gives "
                    f"{tuple(expected.shape)}. Save the model with its own config."
                )
        elif architecture.model and architecture.is_leftover(name):
            continue
        elif architecture.model and base:
            # A base keeps such tensors: a finetune with another head may need them.
            unused.append(kept)
            continue
        if kept in tensors:
            raise WeightsError(f"{folder} holds the tensor {kept!r} twice, under different prefixes.")
        tensors[kept] = saved[old]
    for alias, first in architecture.ties.items():
        if alias in tensors:
            tensors.setdefault(first, tensors[alias])

    source = Checkpoint(folder, architecture, files, tensors)
    if base:
        _check_complete(source, base, unused)
    return source


def check_not_empty(saved: dict[str, Tensor], folder: Path) -> None:
    """Refuse tensors without values."""
    if empty := [name for name, tensor in saved.items() if not tensor.count]:
        raise WeightsError(
            f"The tensor {some(map(repr, empty), 1)} of {folder} is empty, as ZeRO-3 and FSDP leave those that they "
            "have sharded. Gather the weights before you save them."
        )


def _split(architecture: Architecture, name: str, fused: Tensor) -> dict[str, Tensor]:
    """The tensors that a model makes of a fused one. An adapter's factors are for those."""
    import torch

    values = fused.whole()
    bits = torch.from_numpy(values.view(f"i{values.itemsize}").copy())  # torch takes no bfloat16 from numpy.
    parts = architecture.converted({name: bits})
    return {own: InMemory(part.contiguous().numpy().view(values.dtype)) for own, part in parts.items()}


def counterparts(base: Checkpoint, architecture: Architecture) -> dict[str, str]:
    """For each name in this architecture, the base's tensor."""
    names = {**base.architecture.ties, **{name: name for name in base.tensors}}
    if base.architecture.model and "text_config" in base.config and "text_config" not in architecture.settings:
        # A model that also sees images holds its text-only form as a part.
        names = {name.replace("language_model.", "", 1): own for name, own in names.items()}
    found = {architecture.place(name)[0]: own for name, own in names.items() if own in base.tensors}
    return {alias: found[first] for alias, first in architecture.ties.items() if first in found} | found


def _check_complete(source: Checkpoint, base: Checkpoint, unused: list[str]) -> None:
    inherited = counterparts(base, source.architecture)
    if not inherited.keys() & source.tensors.keys():
        raise WeightsError(
            f"No tensor of {source.folder} ({some([*source.tensors, *unused], 2)}) matches one of the base "
            f"({some(base.tensors, 2)}). Name the model that it was finetuned from."
        )
    if source.architecture.model:
        missing = source.architecture.missing(source.tensors)
    else:
        missing = sorted(inherited.keys() - source.tensors.keys())
    if missing:
        raise WeightsError(f"{source.folder} lacks the tensor {some(missing, 3)}. Save the whole model.")
    # The value head of reinforcement learning has no part in a model's answers.
    source.unplaced = [name for name in unused if name not in inherited and not name.startswith("v_head.")]


def in_layout_of(base: Checkpoint, source: Checkpoint, scratch: Path) -> Checkpoint:
    """A finetune with its experts saved as the base has them: one by one, or fused. transformers converts it."""
    architecture = source.architecture
    apart = architecture.converts(base.tensors)
    if architecture.converts(source.tensors) == apart:
        return source
    with quietly():
        model = type(architecture.model).from_pretrained(source.folder, config=architecture.model.config, dtype="auto")
        model._weight_conversions = None  # Or it would be saved in the layout that it was loaded from.
        model.save_pretrained(scratch / "layout", save_original_format=apart)
    write_all(scratch / "layout", source.files)
    return read_full(scratch / "layout", base)
