"""Find the layers of a model in which each row of a pass can have weights of its own."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from registry.weights.merge.linear import OneDnnLinear

_ROWS = 3
_WIDTH = 5
_IN_ORDER = ((_ROWS, _WIDTH), (_ROWS * _WIDTH,), (_ROWS,))


class _Uses(TorchFunctionMode):
    """Counts the operations that compute with each tensor, by its `id`."""

    def __init__(self) -> None:
        self.counts = Counter[int]()

    def __torch_function__(
        self, func: Callable[..., Any], _: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.counts.update(map(id, (*args, *(kwargs or {}).values())))
        return result


@torch.no_grad()
def layers_by_row(model: Any) -> set[str]:
    """The weights that text meets only through their own linear layers, with its rows in order.

    Experts get some tokens of all rows, a state-space block reads weights without calling their layers, and DeBERTa
    projects its positions once for all rows. One pass shows which layers do none of that.
    """
    from transformers.pytorch_utils import Conv1D

    layers = {
        f"{name}.weight": layer
        for name, layer in model.named_modules()
        if type(layer) in (torch.nn.Linear, OneDnnLinear, Conv1D) and "expert" not in name
    }
    calls = Counter[int]()

    def note(layer: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        calls[id(layer.weight)] += bool(inputs) and inputs[0].shape[:-1] in _IN_ORDER

    ids = torch.ones(_ROWS, _WIDTH, dtype=torch.long, device=model.device)
    more = {"decoder_input_ids": ids, "use_cache": False} if model.config.is_encoder_decoder else {}
    # A classifier may refuse these tokens, after its layers have run.
    with ExitStack() as hooks, _Uses() as uses, suppress(ValueError):
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_pre_hook(note))
        model(input_ids=ids, **more)
    output = model.get_output_embeddings()  # It is given only the positions that are scored.
    return {
        name
        for name, layer in layers.items()
        if layer is not output and calls[id(layer.weight)] == uses.counts[id(layer.weight)]
    }
