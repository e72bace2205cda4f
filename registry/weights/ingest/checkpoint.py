"""A checkpoint folder as people have it: its tensors under their saved names, and its other files."""

import re
import zipfile
from collections.abc import Mapping
from functools import partialmethod
from pathlib import Path
from typing import Any, TypeVar

from registry.errors import WeightsError, gist, some
from registry.store.files import read_at_most, read_json
from registry.values.documents import parse_json
from registry.weights.reader import FILE_LIMIT
from registry.weights.tensor import DTYPES, NUMPY, InMemory, Tensor
from registry.weights.tensorfile import quantised, read_tensors

File = TypeVar("File")
_FULL = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER = ("adapter_model.safetensors", "adapter_model.bin")
_VOCABULARY = re.compile(r"tokenizer\.json|tekken\.json|(\w+[-_])?vocab\.(json|txt)|merges\.txt|\w[\w.-]*\.(model|spm)")
_TOKENIZER = re.compile(
    rf"{_VOCABULARY.pattern}|(tokenizer_config|special_tokens_map|added_tokens)\.json|bpe\.codes|dict\.txt"
    r"|chat_template\.(jinja|json)|additional_chat_templates/\w[\w.-]{0,90}\.jinja"
)
_CONFIGS = re.compile(r"((generation|preprocessor|processor|video_preprocessor)_)?config\.json")
_SENTENCE = re.compile(r"(modules|sentence_\w+_config|config_sentence_transformers)\.json|\d+_\w{1,90}/config\.json")
_BEARS_ON_OUTPUT = re.compile(r"[^/]*\.(safetensors|bin|pt|pth|pkl|pickle|joblib|py|tiktoken)")
_KNOWN = re.compile(
    r"(adapter_|pytorch_|tf_|flax_|rust_|openvino_)?model([-.].*)?|consolidated.*|head_start.*"
    r"|(optimizer|scheduler|scaler|rng_state|training_args|random_states|zero_to_fp32).*"
)


_SECONDS_WITHOUT_A_BAR = 2
_OTHER_FOLDERS = ["[!0-9a]*/*", "a[!d]*/*"]


def locate(source: str, revision: str | None = None, weights: bool = True) -> Path:
    """The folder of a local checkpoint, or of a hub model, which is downloaded without its code."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.is_file():
        raise WeightsError(f"{source} is a file. Name the checkpoint's folder.")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source) or ("/" in source and path.parent.is_dir()):
        raise WeightsError(f"There is no folder {source}. Name a checkpoint folder or a hub model.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils.tqdm import tqdm

    def download(*patterns: str) -> Path:
        files: Any = {"allow_patterns": [*patterns], "ignore_patterns": _OTHER_FOLDERS}
        # A model that is cached is there before any bar would show.
        bar = type("Bar", (tqdm,), {"__init__": partialmethod(tqdm.__init__, delay=_SECONDS_WITHOUT_A_BAR)})
        return Path(snapshot_download(source, revision=revision, tqdm_class=bar, **files))

    try:
        if not weights:
            return download("config.json", "*_Pooling/config.json")
        folder = download("*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.codes", "*model*.safetensors")
        return folder if any(folder.glob("*.safetensors")) else download("pytorch_model*.bin", "adapter_model.bin")
    except GatedRepoError:
        raise WeightsError(
            f"{source} is gated. Accept its terms on the hub, and log in with `hf auth login` or HF_TOKEN."
        ) from None
    except Exception as error:  # The hub client has no common error class.
        raise WeightsError(
            f"{source} is not a folder, and the hub does not give a model of that name: {gist(error)}"
        ) from None


def config_of(source: str, revision: str | None = None) -> dict[str, Any]:
    """The config of a local or hub model, without downloading its weights."""
    if not (path := locate(source, revision, weights=False) / "config.json").is_file():
        raise WeightsError(f"{source} holds no config.json. Name a whole model, saved with `save_pretrained`.")
    return read_json(path)


def fetch(source: str, revision: str | None = None) -> list[Path]:
    """The files that make up a local or hub model: its weights, config and tokenizer."""
    folder = locate(source, revision)
    load_tensors(folder)
    weights = [*folder.glob("model*.safetensors*")] or [*folder.glob("pytorch_model*.bin*")]
    return [*weights, *(folder / name for name in load_files(folder) if "/" not in name)]


def chat_template_in(files: Mapping[str, bytes]) -> str | None:
    """The chat template among a checkpoint's files, if it has one."""
    if "chat_template.jinja" in files:
        return files["chat_template.jinja"].decode(errors="replace")
    holders = (
        parse_json(files[name], name) for name in ("tokenizer_config.json", "chat_template.json") if name in files
    )
    return next((str(fields["chat_template"]) for fields in holders if fields.get("chat_template")), None)


def is_adapter(folder: Path) -> bool:
    """Whether a folder holds a PEFT adapter."""
    return (folder / "adapter_config.json").is_file()


def load_tensors(folder: Path) -> dict[str, Tensor]:
    """A folder's tensors, under their saved names."""
    full, adapter = ([name for name in names if (folder / name).is_file()] for names in (_FULL, _ADAPTER))
    if full and is_adapter(folder):
        raise WeightsError(f"{folder} holds both an adapter and full weights. Move one of them elsewhere.")
    if not (found := adapter if is_adapter(folder) else full):
        inner = sorted(path.parent.name for name in (*_FULL, *_ADAPTER) for path in folder.glob(f"*/{name}"))
        remedy = f"Name one of its folders: {some(inner)}." if inner else "Save the model with `save_pretrained`."
        wanted = _ADAPTER[0] if is_adapter(folder) else "adapter_config.json" if adapter else _FULL[0]
        raise WeightsError(f"{folder} holds no {wanted}. {remedy}")
    path = folder / found[0]
    if not (tensors := _load_shards(path) if path.suffix == ".json" else _load_file(path)):
        raise WeightsError(f"{path} holds no tensors.")
    return tensors


def load_files(folder: Path, fallback: dict[str, bytes] | None = None, modules: bool = False) -> dict[str, bytes]:
    """Config and tokenizer files, completed from the base's. Two vocabularies' files are never mixed.

    With `modules`, those of sentence-transformers too.
    """
    own = {}
    kinds = [_CONFIGS, _TOKENIZER, *([_SENTENCE] if modules and (folder / "modules.json").is_file() else [])]
    for path in sorted([*folder.glob("*"), *folder.glob("*/*")]):
        name = path.relative_to(folder).as_posix()
        if path.is_file() and any(kind.fullmatch(name) for kind in kinds):
            own[name] = read_at_most(path, FILE_LIMIT)
            if len(own[name]) > FILE_LIMIT:
                raise WeightsError(f"{path} is larger than the limit of {FILE_LIMIT >> 20} MiB.")
    return completed(own, fallback or {})


def completed(own: dict[str, File], fallback: dict[str, File]) -> dict[str, File]:
    """Some files with those that they lack. A tokenizer is taken whole or not at all."""
    whole = has_vocabulary(own)
    return {name: file for name, file in fallback.items() if not (whole and _TOKENIZER.fullmatch(name))} | own


def module_tensors(folder: Path) -> dict[str, Tensor]:
    """The tensors of a sentence-transformers model's later modules, such as `2_Dense/linear.weight`."""
    if (folder / "config_setfit.json").is_file():
        raise WeightsError(f"{folder} is a SetFit model. Its classifier is a pickle, which is neither read nor summed.")
    tensors: dict[str, Tensor] = {}
    for inner in sorted(folder.glob("[0-9]*_*/")) if (folder / "modules.json").is_file() else ():
        held = {path.name for path in inner.iterdir() if not path.name.startswith(".")}
        if unknown := held - {"config.json", *_FULL}:
            raise WeightsError(
                f"The sentence-transformers module {inner} holds {some(sorted(unknown))}, which has no sum."
            )
        if held & set(_FULL):
            tensors |= {f"{inner.name}/{name}": tensor for name, tensor in load_tensors(inner).items()}
    return tensors


def left_behind(folder: Path) -> list[str]:
    """The weights and code in a folder that are no part of its model, as transformers and PEFT load that."""
    names = sorted(path.name for path in folder.iterdir() if path.is_file())
    return [name for name in names if _BEARS_ON_OUTPUT.fullmatch(name) and not _KNOWN.fullmatch(name)]


def has_vocabulary(files: dict[str, Any]) -> bool:
    """Whether any of these files holds a tokenizer's vocabulary."""
    return any(_VOCABULARY.fullmatch(name) for name in files)


def _load_shards(index: Path) -> dict[str, Tensor]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise WeightsError(f"{index} has no weight_map from tensors to files. Save the model again.")
    shards = {}
    for file in sorted(set(weight_map.values())):
        if not re.fullmatch(r"\w[\w.-]{0,200}\.(safetensors|bin)", file):
            raise WeightsError(f"{index} names {file!r:.200}, which is not a weights file in its own folder.")
        if not (index.parent / file).is_file():
            raise WeightsError(f"The shard {file} of {index.parent} is missing. Copy or download it again.")
        shards[file] = _load_file(index.parent / file)
    for name, file in weight_map.items():
        if name not in shards[file]:
            raise WeightsError(f"{index} puts the tensor {name!r:.200} in {file}, which lacks it.")
    return {name: shards[file][name] for name, file in weight_map.items()}


def _load_file(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return dict(read_tensors(path))
    import torch

    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception:  # Unpickling can raise anything.
        raise WeightsError(
            f"{path} is truncated, or holds more than tensors and so is not safe to read. Save it as safetensors."
        ) from None
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise WeightsError(f"{path} is not a plain state dict. Save the model with `save_pretrained`.")
    tensors: dict[str, Tensor] = {}
    for name, value in state.items():
        if (dtype := DTYPES.get(str(value.dtype).removeprefix("torch."))) is None:
            raise quantised(f"The tensor {name!r} of {path} has the type {value.dtype}")
        memory = value.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
        tensors[name] = InMemory(memory.view(NUMPY[dtype]).reshape(value.shape))
    return tensors
