"""Write a merge as a Hugging Face folder, or as the bare delta."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from registry.files import check_ours, new_file
from registry.values.documents import parse_json
from registry.weights.merge.layout import Merge
from registry.weights.reader import StoredModel
from registry.weights.tensor import NUMPY, Tensor
from registry.weights.tensorfile import read_header, write_tensors

SHARD_BYTES = 5 * 10**9


def write_model(merge: Merge, folder: Path, shard_bytes: int = SHARD_BYTES) -> None:
    """Write a merge's weights, config and tokenizer."""
    write_files(merge.lead.model, folder)
    if (path := folder / "config.json").exists():
        config = parse_json(path.read_bytes(), "The vector's config")
        for field in {"dtype", "torch_dtype"} & config.keys() or {"dtype"}:
            config[field] = NUMPY[merge.dtype].name
        path.write_text(json.dumps(config, indent=2) + "\n")
    with _one_blas_thread(merge):
        _write_shards(merge.tensors, folder, shard_bytes)


def write_base(base: StoredModel, folder: Path) -> None:
    """Write a stored base as a folder."""
    write_files(base, folder)
    _write_shards({name: base.tensor(name) for name in base.manifest.stored}, folder, SHARD_BYTES)


def write_files(model: StoredModel, folder: Path) -> None:
    """Write the config and tokenizer files."""
    for name in model.manifest.files:
        (folder / name).write_bytes(model.file(name))


def write_delta(merge: Merge, path: Path, plan: str) -> None:
    """Write a merge's changes to the base, with the plan in the file's metadata."""
    check_ours(path, "a delta", lambda old: "time_vectors_plan" in read_header(old)[0].get("__metadata__", ()))
    with new_file(path) as temporary, _one_blas_thread(merge):
        write_tensors(temporary, merge.deltas(), {"time_vectors_plan": plan})


def _write_shards(tensors: Mapping[str, Tensor], folder: Path, shard_bytes: int) -> None:
    if sum(tensor.nbytes for tensor in tensors.values()) <= shard_bytes:
        write_tensors(folder / "model.safetensors", tensors)
        return
    from huggingface_hub import split_state_dict_into_shards_factory

    shards = split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_bytes,
    )
    for file, names in shards.filename_to_tensors.items():
        write_tensors(folder / file, {name: tensors[name] for name in names})
    index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _one_blas_thread(merge: Merge) -> AbstractContextManager[object]:
    """The chunks already use every core."""
    if not any(tensor.updates for tensor in merge.tensors.values()):
        return nullcontext()
    from threadpoolctl import threadpool_limits

    limit: AbstractContextManager[object] = threadpool_limits(1, user_api="blas")
    return limit
