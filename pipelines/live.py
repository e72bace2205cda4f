"""One loaded model, switched in place from plan to plan."""

from typing import Any

from registry.resolved import Resolved
from registry.tasks.loading import best_device
from registry.tasks.runner import Runner


class LiveModel:
    """Not for two threads at once."""

    def __init__(self) -> None:
        self._model: tuple[object, Any] = (None, None)
        self._tokenizer: tuple[object, Any] = (None, None)

    def become(self, found: Resolved) -> Runner:
        """The model is loaded anew only for a plan that it cannot hold, such as one with more tokens."""
        merge = found._merge
        layout = {name: (tensor.dtype, tensor.shape) for name, tensor in merge.tensors.items()}
        architecture = (layout, merge.lead.manifest.settings)
        if self._model[0] != architecture:
            self._model = (None, None)
            self._model = (architecture, found.model.to(best_device()).requires_grad_(False))
            del found.model  # It is about to become other plans.
        files = {name: file.meaning for name, file in merge.lead.manifest.files.items() if name != "config.json"}
        if self._tokenizer[0] != files:
            self._tokenizer = (files, found.tokenizer)
        return Runner(found.apply(self._model[1]), self._tokenizer[1])
