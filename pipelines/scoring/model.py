"""One loaded model, switched in place from plan to plan."""

from typing import Any

from registry.resolved import Resolved, merge_for_device
from registry.tasks.model import TaskModel
from registry.values.manifest import TaskSpec
from registry.values.plan import Plan
from registry.weights.merge.heads import output_tensors
from registry.weights.reader import Objects


class LiveModel:
    """One loaded model that is switched from plan to plan. Not for two threads at once."""

    def __init__(self, device: str | None = None, dtype: str | None = None) -> None:
        self._device = device
        self._dtype = dtype
        self._model: tuple[object, Any] = (None, None)
        self._tokenizer: tuple[object, Any] = (None, None)
        self._last: tuple[Plan, TaskSpec | None, TaskModel] | None = None

    def switch_to(self, plan: Plan, objects: Objects, spec: TaskSpec | None = None) -> TaskModel:
        """Switch to a plan. It loads anew only if it cannot hold the plan, as for more tokens."""
        if self._last and self.holds(plan) and self._last[1] == spec:
            return self._last[2]
        self._last = None
        found = Resolved(plan, objects, device=self._device, dtype=self._dtype)
        merge = merge_for_device(found)
        outputs = output_tensors(merge.lead.manifest)  # A head is resized in place.
        layout = {name: (t.dtype, t.shape[name in outputs :]) for name, t in merge.tensors.items()}
        architecture = (layout, merge.lead.manifest.settings | {"id2label": None})
        if self._model[0] != architecture:
            self._model = (None, None)
            self._model = (architecture, found.model.requires_grad_(False))
        files = {name: file.meaning for name, file in merge.lead.manifest.files.items() if name != "config.json"}
        if self._tokenizer[0] != files:
            self._tokenizer = (files, found.tokenizer)
        self._last = (plan, spec, TaskModel.of(found.apply(self._model[1]), self._tokenizer[1], found.task or spec))
        return self._last[2]

    def holds(self, plan: Plan) -> bool:
        """Whether the loaded model is that plan's now."""
        own = self._last[0] if self._last else None
        return own is not None and (own.terms, own.task, own.labels) == (plan.terms, plan.task, plan.labels)
