"""The model for any plans, on one loaded base."""

import math
from collections.abc import Sequence

from cachetools import LRUCache

from pipelines.serving.heads import mixed_features
from pipelines.serving.vector_sets import Mixture, VectorSet
from registry.resolved import merge_of
from registry.tasks.live import LiveModel
from registry.values.manifest import DType
from registry.values.plan import Plan
from registry.weights.device import device_named, fits_in_float32, is_gpu_with_bf16
from registry.weights.merge.cautions import NOTABLE_LOSS, rounding_loss
from registry.weights.merge.heads import output_tensors
from registry.weights.merge.layout import Merge, Part
from registry.weights.reader import Objects
from registry.weights.tensor import Array

_MERGES_KEPT = 256


class PlanModels:
    """Lays plans out in the type that suits the device, and switches one model to them. Not for two threads at once."""

    def __init__(self, objects: Objects, device: str | None, dtype: DType | None) -> None:
        self._objects = objects
        self._dtype = dtype
        self._device = device_named(device)
        self.live = LiveModel(self._device)
        self._merges = LRUCache[object, Merge](_MERGES_KEPT)
        self._has_room: dict[str, bool] = {}
        self._bare: tuple[str, Merge] | None = None

    def merge(self, plan: Plan) -> Merge:
        """A plan's layout. One is kept for as long as its vectors lie in the store as they did."""
        self._objects.prefetch({plan.base, *(term.vector for term in plan.terms)})
        vectors = tuple(self._objects.open(term.vector) for term in plan.terms)
        key = (plan.terms, plan.task, plan.labels.model_dump_json(), vectors)
        if key not in self._merges:
            merge = merge_of(plan, self._objects, self._dtype, fetch=False)
            is_widened = not self._dtype and merge.dtype != "F32" and self._is_better_in_float32(merge)
            self._merges[key] = merge_of(plan, self._objects, "F32", fetch=False) if is_widened else merge
        return self._merges[key]

    def can_mix(self, vector_set: VectorSet) -> bool:
        """Whether each row can have its own weights in all the layers that a set's vectors adapt."""
        return self.live.unmerged_in(vector_set.merge) == set(vector_set.lora_weights)

    def features(self, texts: Sequence[str], mixtures: Sequence[Mixture]) -> Array:
        """For each text, the input of the head's last layer under its own mixture. They are of one family."""
        family = mixtures[0].vector_set
        # Any head of the family will do, so the loaded one stays. It is never read again: `gc` may have freed it.
        if not (self._bare and self._bare[0] == family.family and self.live.holds(self._bare[1])):
            self._bare = (family.family, self.merge(family.bare_plan))
        bare = self._bare[1]
        rows = [list(map(Part, mixture.vector_set.vectors, mixture.weights)) for mixture in mixtures]
        return mixed_features(self.live.mixing(bare, set(family.lora_weights), rows), texts, mixtures)

    def _is_better_in_float32(self, merge: Merge) -> bool:
        """A head is, and so is a dense delta that 16 bits would blur. LoRA is only where 16 bits are slow."""
        if (base := str(merge.lead.manifest.base)) not in self._has_room:
            parameters = sum(math.prod(tensor.shape) for tensor in merge.tensors.values())
            self._has_room[base] = fits_in_float32(parameters, self._device)
        has_lora = any(tensor.updates for tensor in merge.tensors.values())
        if output_tensors(merge.lead.manifest) or (has_lora and not is_gpu_with_bf16(self._device)):
            return self._has_room[base]
        return self._has_room[base] and rounding_loss(merge.without_updates(merge.tensors)) > NOTABLE_LOSS
