"""Settings of attention that hold for the whole process, changed only while our passes run."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch


class _SharedContext:
    """A context that threads may be in at once. The first to enter makes a change, and the last to leave undoes it."""

    def __init__(self, change: Callable[[ExitStack], None]) -> None:
        self._change = change
        self._undo = ExitStack()
        self._lock = threading.Lock()
        self._users = 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._change(self._undo)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()


@_SharedContext
def without_cudnn_attention(undo: ExitStack) -> None:
    """cuDNN's attention plans again for each new shape, which takes longer than the pass."""
    undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
    torch.backends.cuda.enable_cudnn_sdp(False)


@_SharedContext
def without_reading_masks(undo: ExitStack) -> None:
    """transformers reads a padding mask to see whether it can do without, which makes the host wait for the device."""
    from transformers import AttentionMaskInterface

    for name in ("sdpa", "eager"):
        usual = AttentionMaskInterface()[name]
        undo.callback(AttentionMaskInterface.register, name, usual)
        AttentionMaskInterface.register(name, partial(_unread_mask, usual))


def _unread_mask(usual: Callable[..., Any], **arguments: Any) -> Any:
    if arguments.get("attention_mask") is not None:
        arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return usual(**arguments)
