"""The default codec: tensors verbatim."""

from collections.abc import Mapping
from pathlib import Path

from registry.errors import WeightsError
from registry.values.manifest import Stored
from registry.weights.tensor import Tensor
from registry.weights.tensorfile import InFile, write_tensors


def write(path: Path, tensors: Mapping[str, Tensor], references: Mapping[str, Tensor]) -> None:
    """Write the tensors as they are."""
    write_tensors(path, tensors)


def read(entry: InFile, stored: Stored, reference: Tensor | None) -> Tensor:
    """The entry itself, if it is what the manifest describes."""
    if (entry.dtype, entry.shape) != (stored.dtype, stored.shape):
        raise WeightsError("its type or shape is not the manifest's")
    return entry
