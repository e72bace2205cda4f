"""One base on a device. The models that train, score and serve are built around the same tensors."""

import gc
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from registry.weights.device import best_device, free_bytes, to_torch
from registry.weights.reader import StoredModel
from registry.weights.tensor import FLOATS, NUMPY

State = dict[str, torch.Tensor]
_SMALL_SHARE = 1 / 8
"""A base that takes under this share of the free memory stays beside a changed copy of itself."""


class Resident:
    """The tensors of a base that have been read onto a device. Whoever writes to one calls `unshare` first."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device or best_device()
        self._base_id: str | None = None
        self._tensors: State = {}

    @property
    def nbytes(self) -> int:
        """The memory that the tensors take."""
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def build(
        self, load: Callable[[State], Any], base: StoredModel, names: Mapping[str, str], dtype: torch.dtype
    ) -> Any:
        """The model that `load` makes of some of the base's tensors, on the device. `names` has the base's for each.

        transformers would copy tensors that are on a GPU, or reserve their memory a second time. So it loads
        placeholders that take no memory, and the tensors are then put in their places.
        """
        if self._base_id != base.manifest.id:
            self.clear()
        self._base_id = base.manifest.id
        if any(tensor.dtype != dtype for tensor in self._tensors.values()):
            gc.collect()  # A model has cycles of references, and would keep the tensors in their former type.

        def read(name: str) -> torch.Tensor:
            return to_torch(base.tensor(names[name]).whole())

        placeholders = {
            name: torch.full(stored.shape[-1:], math.nan, dtype=dtype).expand(stored.shape)
            for own, name in {own: name for name, own in names.items()}.items()
            if (stored := base.manifest.stored[own]).dtype in FLOATS and stored.count
        }
        model = load(placeholders | {name: read(name) for name in names.keys() - placeholders.keys()})
        places = _places_of(placeholders, model)
        if _has_converted_placeholders(model, places):
            del model
            placeholders = {name: placeholders[name] for name in places}
            model = load(placeholders | {name: read(name) for name in names.keys() - placeholders.keys()})
            places = _places_of(placeholders, model)
        for name, place in places.items():
            place.data = self._tensor(base, names[name], dtype)
        return model.to(self.device)

    def clear(self) -> None:
        """Let go of all the tensors."""
        self._tensors.clear()

    def unshare(self, tensor: torch.Tensor) -> None:
        """Give a model's tensor memory of its own, if it is one of the base's."""
        address = tensor.data_ptr()
        for name in [name for name, own in self._tensors.items() if own.data_ptr() == address]:
            tensor.data = tensor.data.clone()
            if self.nbytes > _SMALL_SHARE * free_bytes(self.device):
                del self._tensors[name]

    def _tensor(self, base: StoredModel, name: str, dtype: torch.dtype) -> torch.Tensor:
        found = self._tensors.pop(name, None)
        exact = (dtype, torch.float32, getattr(torch, NUMPY[base.manifest.stored[name].dtype].name))
        if found is None or found.dtype not in exact:
            found = to_torch(base.tensor(name).whole())
        self._tensors[name] = found.to(self.device).to(dtype)
        return self._tensors[name]


def _places_of(placeholders: State, model: Any) -> State:
    """The model's tensor for each placeholder that it has taken as it is."""

    def layout(tensor: torch.Tensor) -> object:
        return tensor.data_ptr(), tensor.shape, tensor.stride()

    own = {layout(tensor): tensor for tensor in model.state_dict(keep_vars=True).values()}
    return {name: own[layout(tensor)] for name, tensor in placeholders.items() if layout(tensor) in own}


def _has_converted_placeholders(model: Any, places: State) -> bool:
    """Whether loading made new tensors out of placeholders, as it does when it fuses experts."""
    taken = set(map(id, places.values()))
    others = (tensor for tensor in model.state_dict(keep_vars=True).values() if id(tensor) not in taken)
    return any(tensor.isnan().any() for tensor in others)
