"""A merge as a loaded model. Its tensors are computed straight into memory, and nothing is written."""

import json
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from registry.errors import WeightsError
from registry.weights.architecture import LOADING, model_class, quietly
from registry.weights.device import to_torch
from registry.weights.layouts import module_folder
from registry.weights.merge.apply import note_loaded
from registry.weights.merge.export import config_of, one_blas_thread
from registry.weights.merge.layout import Merge
from registry.weights.merge.resident import Resident, State
from registry.weights.tensor import NUMPY, on_all_cores


def load(
    merge: Merge, device: torch.device, meanwhile: Callable[[], object] = lambda: None, resident: Resident | None = None
) -> Any:
    """A transformers model, in evaluation mode. `meanwhile` is called while other threads compute its tensors.

    With `resident`, the tensors that the merge leaves as they are in the base are shared with it.
    """
    if not (cls := model_class(config := config_of(merge))):
        raise WeightsError(
            f"transformers has no class {config.get('architectures')}, and a model's own code is never run. "
            "Save the model and load it yourself."
        )
    fields = {key: value for key, value in config.items() if not key.endswith("_implementation")}
    dtype = getattr(torch, NUMPY[merge.dtype].name)
    shared = merge.as_in_the_base() if resident else {}
    with ThreadPoolExecutor(1) as pool:
        computing = pool.submit(_state, merge, shared)
        meanwhile()
        state = computing.result()

    def from_pretrained(of_the_base: State) -> Any:
        with LOADING, quietly():
            return cls.from_pretrained(
                None,
                config=cls.config_class.from_dict(fields),
                state_dict=state | of_the_base,
                use_kernels=False,
                dtype=dtype,
            )

    base = merge.lead.model.base
    model = resident.build(from_pretrained, base, shared, dtype) if resident and base else from_pretrained({})
    if "generation_config.json" in merge.lead.manifest.files and model.can_generate():
        settings = json.loads(merge.lead.model.file("generation_config.json"))
        model.generation_config = type(model.generation_config).from_dict(settings)
    note_loaded(model.to(device).eval(), merge)
    return model


def _state(merge: Merge, left_out: Collection[str]) -> State:
    wanted = {name: total for name, total in merge.tensors.items() if not (module_folder(name) or name in left_out)}
    arrays = {name: np.empty(total.count, NUMPY[total.dtype]) for name, total in wanted.items()}

    def fill(job: tuple[str, int]) -> None:
        name, index = job
        arrays[name][wanted[name].extent(index)] = wanted[name].chunk(index)

    with one_blas_thread(merge):
        on_all_cores(fill, [(name, index) for name, total in wanted.items() for index in total.chunks])
    return {name: to_torch(array.reshape(wanted[name].shape)) for name, array in arrays.items()}
