"""Turn a loaded model into a merge, in place and on its own device.

Every tensor is computed afresh from the store, so nothing accumulates. One that is already right is skipped.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from registry.errors import WeightsError, some
from registry.weights.architecture import Architecture, architecture_of, settings_of
from registry.weights.device import to_torch
from registry.weights.layouts import module_folder
from registry.weights.merge.agreement import differing_settings
from registry.weights.merge.export import config_of
from registry.weights.merge.heads import output_tensors
from registry.weights.merge.layout import Merge
from registry.weights.merge.sums import Sum, overflow
from registry.weights.tensor import NUMPY

_SAMPLES = 16
_KEPT_ON_CPU = 64 << 20
_KEPT_ON_A_DEVICE = 512 << 20
"""Bytes of the base. The rest is read again at each switch, mostly from the system's file cache."""


@dataclass
class _Memory:
    """What was last written to a model."""

    recipes: dict[str, tuple[object, object]] = field(default_factory=dict)
    sample: torch.Tensor | None = None
    pivots: dict[str, tuple[str, torch.Tensor]] = field(default_factory=dict)
    """The base's value of each tensor that LoRA changes, kept on the model's device."""
    configs: object = None
    architecture: Architecture | None = None


class _Converted(NamedTuple):
    """A tensor that transformers makes from several saved ones, as it fuses experts."""

    name: str
    shape: tuple[int, ...]
    parts: dict[str, Sum]
    architecture: Architecture

    @property
    def recipe(self) -> object:
        return [self.name, *(part.recipe for part in self.parts.values())]

    @property
    def updates(self) -> bool:
        return any(part.updates for part in self.parts.values())

    def value(self) -> Any:
        return self.architecture.converted({name: to_torch(t.whole()) for name, t in self.parts.items()})[self.name]


_memories: WeakKeyDictionary[torch.nn.Module, _Memory] = WeakKeyDictionary()


@torch.no_grad()
def switch(model: Any, merge: Merge, before_writing: Callable[[torch.Tensor], None] = lambda _: None) -> None:
    """Write a merge's weights into a loaded model."""
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, torch.nn.Module):
        raise WeightsError(f"A {type(model).__name__} is not a model. Pass one that transformers loaded.")
    memory = _memories.setdefault(model, _Memory())
    state: dict[str, torch.Tensor] = model.state_dict(keep_vars=True)
    wanted = _wanted(model, state, merge, memory)
    outputs = output_tensors(merge.lead.manifest)
    _check_fit(state, wanted, outputs)
    _adopt_configs(model, merge, memory)
    for name in (name for name in outputs if state[name].shape != wanted[name].shape):
        state[name] = _replace(model, name, state[name], wanted[name].shape)
        model.get_submodule(name.rpartition(".")[0]).out_features = model.num_labels = wanted[name].shape[0]  # type: ignore[assignment]
    # Writes through `.data`, as in PEFT's merge, leave no other trace.
    if memory.sample is None or not torch.equal(memory.sample, _sample(state)):
        memory.recipes.clear()
    memory.sample = None

    written: dict[int, Sum | _Converted] = {}
    for name, total in wanted.items():
        target = state[name]
        if id(target) in written:
            if written[id(target)].recipe == total.recipe:
                continue
            target = state[name] = _replace(model, name, target, target.shape)
        written[id(target)] = total
        if memory.recipes.get(name) != (total.recipe, _stamp(target)):
            before_writing(target)
            _write(target, total, memory)
            memory.recipes[name] = (total.recipe, _stamp(target))
    memory.sample = _sample(state)


def note_loaded(model: Any, merge: Merge) -> None:
    """Take note that a model was just loaded as this merge, so that its first switch writes only what differs."""
    memory = _memories.setdefault(model, _Memory())
    state = model.state_dict(keep_vars=True)
    wanted = _wanted(model, state, merge, memory)
    memory.recipes = {name: (total.recipe, _stamp(state[name])) for name, total in wanted.items() if name in state}
    with torch.no_grad():
        memory.sample = _sample(state)


def _wanted(model: Any, state: dict[str, torch.Tensor], merge: Merge, memory: _Memory) -> dict[str, Sum | _Converted]:
    """What each of the model's tensors is to hold."""
    saved = {**merge.tensors, **{alias: merge.tensors[first] for alias, first in merge.ties.items()}}
    saved = {name: total for name, total in saved.items() if not module_folder(name)}
    if saved.keys() <= state.keys() or not hasattr(model, "base_model_prefix"):
        return dict(saved)
    memory.architecture = architecture = memory.architecture or architecture_of(config_of(merge))
    wanted: dict[str, Sum | _Converted] = {}
    groups = defaultdict[str, dict[str, Sum]](dict)
    for name, total in saved.items():
        kept, target = architecture.place(name)
        (wanted if kept == target else groups[target])[kept] = total
    for parts in groups.values():
        shapes = architecture.converted({name: torch.empty(t.shape, device="meta") for name, t in parts.items()})
        wanted |= {name: _Converted(name, tuple(t.shape), parts, architecture) for name, t in shapes.items()}
    return wanted


def _write(target: torch.Tensor, total: Sum | _Converted, memory: _Memory) -> None:
    if isinstance(total, _Converted):
        target.copy_(_rounded(total.value(), next(iter(total.parts.values())), target))
        return
    if total.dense and target.device.type != "cpu" and total.dtype != "F64":
        target.copy_(_rounded(_summed_on(target.device, total), total, target))
        return
    if total.dense or not total.updates or total.dtype == "F64":
        target.copy_(_rounded(to_torch(total.whole()), total, target))
        return
    sha256, pivot = memory.pivots.get(total.name, (None, target))
    if sha256 != total.pivot.stored.sha256 or pivot.device != target.device:
        pivot = to_torch(total.pivot.whole()).to(target.device)
        memory.pivots.pop(total.name, None)
        room = _KEPT_ON_CPU if pivot.device.type == "cpu" else _KEPT_ON_A_DEVICE
        if pivot.nbytes + sum(kept.nbytes for _, kept in memory.pivots.values()) <= room:
            memory.pivots[total.name] = (total.pivot.stored.sha256, pivot)
    left, right = (torch.from_numpy(factor).to(target.device) for factor in total.factors())
    with _full_precision(target.device):
        if total.dtype == "F32" and target.dtype == torch.float32:
            torch.addmm(pivot.float(), left, right, out=target)
        else:
            target.copy_(_rounded(torch.addmm(pivot.float(), left, right), total, target))


def _rounded(values: torch.Tensor, total: Sum, target: torch.Tensor) -> torch.Tensor:
    """A sum in its own type, and then in the model's. Of the types, only float16 is narrow enough to overflow."""
    for dtype in (getattr(torch, NUMPY[total.dtype].name), target.dtype):
        values = values.to(dtype)
        if dtype == torch.float16 and values.isinf().any():
            raise overflow(total.name, "F16")
    return values


def _full_precision(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext()


def _summed_on(device: torch.device, total: Sum) -> torch.Tensor:
    """A dense sum as the executor computes it, on another device."""
    pivot = to_torch(total.pivot.whole()).to(device).float()
    change = torch.zeros_like(pivot)
    for weight, tensor in total.dense:
        change += weight * (to_torch(tensor.whole()).to(device) - pivot)
    if total.updates:
        with _full_precision(device):
            change += torch.mm(*(torch.from_numpy(factor).to(device) for factor in total.factors()))
    return change + pivot


def _check_fit(state: dict[str, torch.Tensor], wanted: dict[str, Sum | _Converted], outputs: list[str]) -> None:
    """A head may have any number of labels."""
    problem = None
    if lone := state.keys() ^ wanted.keys():
        problem = f"only one of them has the tensor {some(sorted(lone), 3)}"
    for name, tensor in state.items() if not problem else ():
        if tensor.shape[name in outputs :] != wanted[name].shape[name in outputs :]:
            problem = f"{name!r} has the shape {tuple(tensor.shape)}, not {wanted[name].shape}"
        elif tensor.is_meta or tensor.is_inference():
            problem = f"{name!r} is offloaded, or was made in inference mode"
        elif wanted[name].updates and not tensor.is_floating_point():
            problem = f"{name!r} is quantised"
    if problem:
        raise WeightsError(
            f"The model does not fit the plan: {problem}. Load the base with the vector's own class, or use `.model`."
        )


def _adopt_configs(model: Any, merge: Merge, memory: _Memory) -> None:
    """Labels and generation settings are taken over. Any other difference means another architecture."""
    manifest = merge.lead.manifest
    configs = (
        manifest.settings,
        manifest.files.get("generation_config.json"),
        manifest.files.get("config.json"),
        merge.labels,
    )
    if memory.configs == configs or not hasattr(model, "config"):
        return
    if differences := differing_settings(settings_of(model.config.to_dict()), manifest.settings):
        raise WeightsError(f"The model's config and the plan's differ in {some(differences, 3)}. Use `.model`.")
    config = config_of(merge)
    if labels := config.get("id2label") or manifest.settings.get("id2label"):
        model.config.id2label = {int(number): label for number, label in labels.items()}
        model.config.label2id = {label: int(number) for number, label in labels.items()}
        model.config.problem_type = config.get("problem_type")
    if configs[1] and getattr(model, "generation_config", None) is not None:
        fields = json.loads(merge.lead.model.file("generation_config.json"))
        model.generation_config = type(model.generation_config).from_dict(fields)
    memory.configs = configs


def _replace(model: torch.nn.Module, name: str, old: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Give a tensor new memory, which is tied to no other."""
    own = torch.nn.Parameter(old.new_empty(shape), requires_grad=old.requires_grad)
    owner, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(owner), leaf, own)
    getattr(model, "all_tied_weights_keys", {}).pop(name, None)
    return own


def _stamp(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor._version, tensor.dtype


def _sample(state: dict[str, torch.Tensor]) -> torch.Tensor:
    device = next(iter(state.values())).device
    return torch.cat([t.reshape(-1)[:: t.numel() // _SAMPLES + 1].to(device) for t in state.values()]).cpu()
