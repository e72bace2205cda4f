"""The paper's experiments. Each is a module with `run(study)`, or with `of_matrix(matrix)` if it needs only scores."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from pipelines.experiments.findings import Finding
from pipelines.scoring.matrix import Matrix

if TYPE_CHECKING:
    from pipelines.scoring.study import Study


def run(name: str, study: Callable[[], "Study"], matrix: Callable[[], Matrix], twice: bool = False) -> Finding:
    """Run an experiment, and if `twice`, again on the variant `reseeded`. Vectors are read only if they are needed."""
    found = module(name)
    study = cache(study)
    finding: Finding = found.run(study()) if hasattr(found, "run") else found.of_matrix(matrix())
    if not twice:
        return finding
    other = study().reseeded()
    return finding.model_copy(update={"reseeded": run(name, lambda: other, other.matrix)})


def module(name: str) -> Any:
    """An experiment's module."""
    return import_module(f"{__name__}.{name}")
