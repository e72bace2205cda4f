"""A weighted mean of full checkpoints, streamed straight from their folders. Nothing is hashed or registered."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from registry.errors import InputError, WeightsError, some
from registry.store.files import write_all
from registry.values.manifest import Stored
from registry.weights.architecture import settings_of
from registry.weights.ingest.checkpoint import has_vocabulary, is_adapter, left_behind, load_files, load_tensors
from registry.weights.ingest.identity import describe_file
from registry.weights.ingest.source import config_in
from registry.weights.merge.agreement import differing_settings
from registry.weights.merge.export import SHARD_BYTES, write_shards
from registry.weights.merge.sums import Sum
from registry.weights.reader import Verified
from registry.weights.tensor import FLOATS, Array, Tensor

_REMEDY = "`tvec add` reads them with transformers, and `tvec resolve` then says whether they can be mixed."


class _AsItLies(Verified):
    """A checkpoint's tensor, which has no checksum to be verified by."""

    def __init__(self, tensor: Tensor) -> None:
        self.dtype = tensor.dtype
        self.shape = tensor.shape
        self._tensor = tensor
        self.stored = Stored(dtype=tensor.dtype, shape=tensor.shape, sha256="0" * 64, check=0)

    def chunk(self, index: int, slot: str = "read") -> Array:
        return self._tensor.chunk(index, slot)

    def check_hash(self) -> None:
        pass


class _Finite(Sum):
    def chunk(self, index: int, slot: str = "read") -> Array:
        if not np.isfinite(values := super().chunk(index, slot)).all():
            raise WeightsError(f"The tensor {self.name!r} holds NaN or infinity in one of the checkpoints.")
        return values


def write_mean(folders: Sequence[Path], weights: Sequence[float], out: Path) -> None:
    """The weights sum to 1, so the base cancels. The checkpoints are saved alike; the first gives the files."""
    if len(weights) != len(folders) or not math.isclose(math.fsum(weights), 1, abs_tol=1e-9):
        raise InputError(
            f"Give {len(folders)} weights that sum to 1. To scale a vector, list its base among the checkpoints."
        )
    files = [load_files(folder) for folder in folders]
    saved = list(map(load_tensors, folders))
    for folder, own, tensors in zip(folders, files, saved, strict=True):
        if problem := _unfit(folder) or _difference(files[0], own, folder) or _other_layout(saved[0], tensors):
            raise WeightsError(f"{folder} cannot be merged with {folders[0]} as it lies: {problem}. {_REMEDY}")
    sums: dict[str, Tensor] = {}
    for name, first in saved[0].items():
        others = [(weight, _AsItLies(tensors[name])) for weight, tensors in zip(weights[1:], saved[1:], strict=True)]
        if first.dtype not in FLOATS and any(not np.array_equal(first.whole(), t.whole()) for _, t in others):
            raise WeightsError(
                f"The tensor {name!r} holds integers that differ among the checkpoints, so it has no sum."
            )
        sums[name] = _Finite(name, first.dtype, _AsItLies(first), others) if first.dtype in FLOATS else first
    write_all(out, files[0])
    write_shards(sums, out, SHARD_BYTES)


def _unfit(folder: Path) -> str | None:
    if is_adapter(folder) or (folder / "modules.json").exists():
        return "it is an adapter, or has modules of sentence-transformers"
    return f"it also holds {some(unread)}" if (unread := left_behind(folder)) else None


def _difference(first: dict[str, bytes], second: dict[str, bytes], folder: Path) -> str | None:
    one, other = (config_in(files, folder) for files in (first, second))
    if other.get("quantization_config"):
        return "it is quantised"
    named = [key for key in ("id2label", "problem_type", "architectures") if one.get(key) != other.get(key)]
    if differences := [*named, *differing_settings(settings_of(one), settings_of(other))]:
        return f"their configs differ in {some(differences, 3)}"
    words = [
        {describe_file(n, d).meaning for n, d in files.items() if has_vocabulary({n: d}) or n == "added_tokens.json"}
        for files in (first, second)
    ]
    return "their tokenizers' files differ" if all(words) and words[0] != words[1] else None


def _other_layout(first: dict[str, Tensor], second: dict[str, Tensor]) -> str | None:
    one, other = ({(name, t.dtype, t.shape) for name, t in tensors.items()} for tensors in (first, second))
    return (
        f"they differ in the name, type or shape of {some(sorted({n for n, _, _ in one ^ other}), 3)}"
        if one != other
        else None
    )
