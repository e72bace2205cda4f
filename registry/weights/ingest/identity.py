"""What identifies tensors and files, apart from how they happen to be saved."""

import hashlib
import json
import math
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from registry.errors import WeightsError
from registry.store.files import write_all
from registry.values.documents import digest
from registry.values.manifest import File, Stored
from registry.weights.architecture import quietly
from registry.weights.ingest.checkpoint import has_vocabulary
from registry.weights.tensor import FLOATS, NUMPY, Array, Tensor, chunk_check, raw, widest

_VOLATILE = {
    *("transformers_version", "_name_or_path", "name_or_path", "_commit_hash", "_from_model_config"),
    *("is_local", "local_files_only", "special_tokens_map_file", "tokenizer_file", "truncation", "padding"),
}
_PROBE = "The 2015 École re-opened,  didn't it?\nYES: <b>東京</b> 3.14"
_SAMPLED = 7
_vocabularies: dict[str, str] = {}


class Scan(NamedTuple):
    """What one pass over a tensor found."""

    stored: Stored
    unchanged: bool
    cosine: float | None
    """The cosine between the tensor and the reference, in a sample."""


def scan(tensor: Tensor, reference: Tensor | None, label: str) -> Scan:
    """Hash a tensor, refuse it unless it is finite, and compare it with the base's, in one pass."""
    sha256 = hashlib.sha256()
    check = 0
    cosine = None
    floats = tensor.dtype in FLOATS
    # An unchanged tensor is rebuilt from the base's by a cast, which must give the very same bits.
    unchanged = reference is not None and widest([tensor.dtype, reference.dtype]) == tensor.dtype
    working = NUMPY[widest([tensor.dtype, "F32"])]
    for index in tensor.chunks:
        chunk = tensor.chunk(index)
        sha256.update(raw(chunk))
        check += chunk_check(chunk, index)
        values = chunk.astype(working, copy=False)
        if floats and not np.isfinite(values).all():
            raise WeightsError(
                f"The tensor {label} holds NaN or infinity. The training diverged; use another checkpoint."
            )
        if reference and (unchanged or not index):
            other = reference.chunk(index, "reference")
            unchanged = unchanged and np.array_equal(chunk.view("u1"), other.astype(chunk.dtype, copy=False).view("u1"))
            if floats and not index:  # A sample is enough to tell a wrong base.
                cosine = _cosine(values[::_SAMPLED].astype(np.float64), other[::_SAMPLED].astype(np.float64))
    stored = Stored(dtype=tensor.dtype, shape=tensor.shape, sha256=sha256.hexdigest(), check=check % (1 << 64))
    return Scan(stored, unchanged, cosine)


def _cosine(first: Array, second: Array) -> float | None:
    norms = math.sqrt((first @ first) * (second @ second))
    return float(first @ second) / norms if norms else None


def describe_file(name: str, data: bytes) -> File:
    """A config or tokenizer file's hashes: of its bytes, and of what it means."""
    meaning = sha256 = hashlib.sha256(data).hexdigest()
    if name.endswith(".json") and "vocab" not in name and name not in ("added_tokens.json", "modules.json"):
        try:
            meaning = digest({key: value for key, value in json.loads(data).items() if key not in _VOLATILE})
        except (ValueError, AttributeError, RecursionError):
            raise WeightsError(f"The checkpoint's {name} is not a JSON object. Save it again.") from None
    return File(sha256=sha256, size=len(data), meaning=meaning)


def vocabulary_of(files: dict[str, bytes], described: dict[str, File]) -> str | None:
    """A hash of what the tokenizer does. Its files change whenever another release saves them again."""
    if not has_vocabulary(files):
        return None
    key = digest({name: file.meaning for name, file in described.items()})
    if key not in _vocabularies:
        from transformers import AutoTokenizer

        with TemporaryDirectory() as folder, quietly():
            write_all(Path(folder), files)
            try:
                tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
                _vocabularies[key] = digest([tokenizer.get_vocab(), tokenizer(_PROBE)["input_ids"]])
            except Exception:  # A tokenizer that needs its own code can only be compared by its files.
                return digest({name: file.meaning for name, file in described.items() if has_vocabulary({name: file})})
    return _vocabularies[key]
