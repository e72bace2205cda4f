"""Makes and measures time vectors: `pipelines.train(rows, task="topic")`, then `backtest`, `tune` and `check`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipelines.api import backtest, check, compact, train, tune

__all__ = ["backtest", "check", "compact", "train", "tune"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'pipelines' has no attribute {name!r}")
    return getattr(import_module("pipelines.api"), name)
