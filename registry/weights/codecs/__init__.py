"""How an object's tensors lie in its blob. Every codec is bit-exact, and none is part of an id."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

from registry.errors import InputError
from registry.values.manifest import Stored
from registry.weights.tensor import Tensor
from registry.weights.tensorfile import InFile

CODECS = ("raw", "zstd")


class Codec(Protocol):
    """A module of this package. A reference is the base's tensor of the same shape, if there is one."""

    def write(self, path: Path, tensors: Mapping[str, Tensor], references: Mapping[str, Tensor]) -> None:
        """Write tensors as one safetensors file."""

    def read(self, entry: InFile, stored: Stored, reference: Tensor | None) -> Tensor:
        """A tensor, from its entry in that file."""


def codec(name: str) -> Codec:
    """A codec's module."""
    if name not in CODECS:
        raise InputError(f"There is no codec {name!r:.40} in this release. Choose from: {', '.join(CODECS)}.")
    return cast(Codec, import_module(f"{__name__}.{name}"))
