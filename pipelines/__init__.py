"""Makes and measures time vectors: `pipelines.train(rows, task="topic")`, then `update` as more rows arrive."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipelines.api import (
        accept,
        adopt,
        advisories,
        backtest,
        batches,
        changes,
        check,
        compact,
        forget,
        log,
        pause,
        relabel,
        resume,
        status,
        train,
        tune,
        undo,
        update,
    )

__all__ = [
    "accept",
    "adopt",
    "advisories",
    "backtest",
    "batches",
    "changes",
    "check",
    "compact",
    "forget",
    "log",
    "pause",
    "relabel",
    "resume",
    "status",
    "train",
    "tune",
    "undo",
    "update",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'pipelines' has no attribute {name!r}")
    return getattr(import_module("pipelines.api"), name)
