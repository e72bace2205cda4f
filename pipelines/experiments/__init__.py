"""The paper's experiments. Each is a module with `run(study)`, or with `of_matrix(matrix)` if it needs only scores."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

from pipelines.experiments.findings import Finding
from pipelines.scoring.matrix import Matrix

if TYPE_CHECKING:
    from pipelines.scoring.study import Study


def run(name: str, study: Callable[[], "Study"], matrix: Callable[[], Matrix]) -> Finding:
    """Run an experiment. The series' vectors are read only if it needs them."""
    found = module(name)
    finding: Finding = found.run(study()) if hasattr(found, "run") else found.of_matrix(matrix())
    return finding


def module(name: str) -> Any:
    """An experiment's module."""
    return import_module(f"{__name__}.{name}")
