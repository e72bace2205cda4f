"""Write a merge as a Hugging Face folder, or as the bare delta."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from registry.store.files import check_ours, new_file, write_all
from registry.values.documents import parse_json
from registry.weights.layouts import module_folder
from registry.weights.merge.heads import output_tensors
from registry.weights.merge.layout import Merge
from registry.weights.reader import StoredModel
from registry.weights.tensor import NUMPY, Tensor
from registry.weights.tensorfile import read_header, write_tensors

SHARD_BYTES = 5 * 10**9


def write_model(merge: Merge, folder: Path, shard_bytes: int = SHARD_BYTES) -> None:
    """Write a merge's weights, config and tokenizer, under the names that `save_pretrained` gives."""
    write_files(merge.lead.model, folder)
    if "config.json" in merge.lead.manifest.files:
        (folder / "config.json").write_text(json.dumps(_able_to_pad(config_of(merge), folder), indent=2) + "\n")
    names = merge.lead.manifest.saved_as
    with one_blas_thread(merge):
        write_shards(
            {names.get(n, n): t for n, t in merge.tensors.items() if not module_folder(n)}, folder, shard_bytes
        )
        write_modules(merge, folder)


def _able_to_pad(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A decoder's head finds each text's last token by the padding. One that has no such token gets one."""
    has_head = "SequenceClassification" in str(config.get("architectures"))
    if not has_head or config.get("pad_token_id") is not None or not any(folder.glob("tokenizer*")):
        return config
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    spare = (token for token in tokenizer.all_special_ids if token != tokenizer("a").input_ids[-1])
    if tokenizer.pad_token is None and (token := next(spare, None)) is not None:
        tokenizer.pad_token_id = token
        tokenizer.padding_side = "right"
        tokenizer.save_pretrained(folder)
    return config | {"pad_token_id": tokenizer.pad_token_id}


def write_modules(merge: Merge, folder: Path) -> None:
    """Write the tensors of sentence-transformers' later modules."""
    for inner in {module_folder(name) for name in merge.tensors} - {""}:
        own = {name.partition("/")[2]: t for name, t in merge.tensors.items() if module_folder(name) == inner}
        (folder / inner).mkdir(exist_ok=True)
        write_tensors(folder / inner / "model.safetensors", own)


def config_of(merge: Merge) -> dict[str, Any]:
    """The merged model's config. A head's outputs have the names that `predict` gives them."""
    manifest = merge.lead.manifest
    if "config.json" not in manifest.files:
        return {}
    config = parse_json(merge.lead.model.file("config.json"), "The vector's config")
    for field in {"dtype", "torch_dtype"} & config.keys() or {"dtype"}:
        config[field] = NUMPY[merge.dtype].name
    has_head = output_tensors(manifest) or "SequenceClassification" in str(config.get("architectures"))
    if has_head and (labels := merge.labels or manifest.head_labels):
        config |= {"id2label": dict(enumerate(labels)), "label2id": {label: n for n, label in enumerate(labels)}}
        config |= dict.fromkeys({"num_labels", "_num_labels"} & config.keys(), len(labels))
    return config


def write_base(base: StoredModel, folder: Path) -> None:
    """Write a stored base as a folder."""
    write_files(base, folder)
    write_shards({name: base.tensor(name) for name in base.manifest.stored}, folder, SHARD_BYTES)


def write_files(model: StoredModel, folder: Path) -> None:
    """Write the config and tokenizer files. A vector that was added without a tokenizer gets any that its base has."""
    if model.base and not model.manifest.vocabulary:
        write_files(model.base, folder)
    write_all(folder, {name: model.file(name) for name in model.manifest.files})


def write_delta(merge: Merge, path: Path, plan: str) -> None:
    """Write a merge's changes to the base, with the plan in the file's metadata."""
    check_ours(path, "a delta", lambda old: "time_vectors_plan" in read_header(old)[0].get("__metadata__", ()))
    with new_file(path) as temporary, one_blas_thread(merge):
        write_tensors(temporary, merge.deltas(), {"time_vectors_plan": plan})


def write_shards(tensors: Mapping[str, Tensor], folder: Path, shard_bytes: int) -> None:
    """Write tensors as one file, or as several with their index."""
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


def one_blas_thread(merge: Merge) -> AbstractContextManager[object]:
    """The chunks already use every core."""
    if not any(tensor.updates for tensor in merge.tensors.values()):
        return nullcontext()
    from threadpoolctl import threadpool_limits

    limit: AbstractContextManager[object] = threadpool_limits(1, user_api="blas")
    return limit
