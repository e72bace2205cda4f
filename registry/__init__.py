"""A model registry for weight deltas over time: `registry.resolve(task="newssum", period="2015")`."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from registry.errors import RegistryError, RegistryWarning

if TYPE_CHECKING:
    from registry.api import Registry, resolve
    from registry.resolved import Resolved
    from registry.values.plan import Plan

__all__ = ["Plan", "Registry", "RegistryError", "RegistryWarning", "Resolved", "resolve"]

# These libraries report usage unless told not to. A value that the user has set wins.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
# torch's idle threads spin for milliseconds, which makes a step many times slower beside any other busy process.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "500")

_HOMES = {"Plan": "values.plan", "Registry": "api", "Resolved": "resolved", "resolve": "api"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'registry' has no attribute {name!r}")
    return getattr(import_module(f"registry.{_HOMES[name]}"), name)
