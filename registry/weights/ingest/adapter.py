"""Read a PEFT adapter. Plain LoRA stays factored; any other method that can merge is merged by PEFT."""

import math
import re
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal

from registry.errors import WeightsError, gist, some
from registry.store.files import read_json
from registry.values.manifest import AdapterOrigin, LowRank, factors_fit
from registry.weights.architecture import Architecture, architecture_of, model_class
from registry.weights.ingest.checkpoint import load_files, load_tensors
from registry.weights.ingest.peft_merge import merge_with_peft
from registry.weights.ingest.source import Checkpoint, check_not_empty, config_in, counterparts, read_full
from registry.weights.layouts import MODEL_CONFIG, is_saved_whole
from registry.weights.tensor import Tensor

_FACTOR = re.compile(r"(.+)\.lora_(?:embedding_([AB])|([AB])\.weight)")
_AROUND_A_NAME = re.compile(
    r"^(module\.|_orig_mod\.)*base_model\.model\.|_(orig_mod|(fsdp|checkpoint)_wrapped_module)\."
    r"|\.(base_layer|modules_to_save(\.default)?)(?=\.)|(?:(?<=\.lora_[AB])|(?<=\.lora_embedding_[AB]))\.default\b"
)
"""What PEFT, compiling and distributed training add to a tensor's name."""
# Any other option that is switched on may change what the factors mean, so PEFT has to merge them.
_PLAIN_OPTIONS = re.compile(
    r"(peft|task)_type|auto_mapping|peft_version|base_model_name_or_path|revision|inference_mode|r|bias"
    r"|(target|exclude)_modules|lora_(alpha|dropout)|fan_in_fan_out|use_rslora|modules_to_save|init_lora_weights"
    r"|layers_(to_transform|pattern)|(rank|alpha)_pattern|megatron_core|qalora_group_size|eva_config"
)
_HEADS = {
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
}


def named_base(folder: Path) -> tuple[str | None, str | None]:
    """The base that an adapter names, and its revision."""
    options = read_json(folder / "adapter_config.json")
    name = options.get("base_model_name_or_path")
    return (str(name) if name else None), options.get("revision")


def read_adapter(
    folder: Path, base: Checkpoint, scratch: Path, labels: Sequence[str], ignore_unknown_options: bool
) -> Checkpoint:
    """Read an adapter of `base`, whose head has these `labels`. One that PEFT has to merge is written to `scratch`."""
    options = read_json(folder / "adapter_config.json")
    _refuse_unmergeable(options, folder)
    _check_options(options, folder, ignore_unknown_options)
    saved = {
        _AROUND_A_NAME.sub("", name): tensor
        for name, tensor in load_tensors(folder).items()
        if ".original_module." not in name  # PEFT saves a resized embedding twice: as it was, and as it was trained.
    }
    check_not_empty(saved, folder)
    files = load_files(folder, base.files, modules=True)
    if (folder / MODEL_CONFIG).is_file():
        files["config.json"] = (folder / MODEL_CONFIG).read_bytes()
    source = Checkpoint(folder, base.architecture, files, {})
    # Beside a QLoRA adapter lies the config of the quantised copy that it was trained on. The base is not that copy.
    config = {key: value for key, value in config_in(files, folder).items() if "quantization" not in key}
    source.set_config(_adapted_config(config, options, saved, folder))
    if not (folder / MODEL_CONFIG).is_file() and not (folder / "config.json").is_file():
        _name_labels(source, labels)
    if not source.architecture.model:
        raise WeightsError(f"transformers does not know the base's architecture, so {folder} cannot be applied to it.")
    is_plain_lora = options.get("peft_type") == "LORA" and not _unusual_options(options)
    if not is_plain_lora or _needs_peft(saved, source.architecture, base):
        merge_with_peft(source, base, scratch)
        return read_full(scratch, base)
    try:
        _fill(source, base, options, saved)
    except (KeyError, TypeError, AttributeError, re.error) as error:
        raise WeightsError(f"{folder}/adapter_config.json is not a valid LoRA config: {gist(error)}") from None
    return source


def _unusual_options(options: dict[str, Any]) -> set[str]:
    """The options that a config sets beyond those of plain LoRA."""
    return {option for option, value in options.items() if value and not _PLAIN_OPTIONS.fullmatch(option)}


def _check_options(options: dict[str, Any], folder: Path, ignore_unknown: bool) -> None:
    """Refuse options that PEFT would pass over, since they may change what the adapter's weights mean."""
    if not (unusual := _unusual_options(options)) or ignore_unknown:
        return
    from peft import PEFT_TYPE_TO_CONFIG_MAPPING

    config_class = PEFT_TYPE_TO_CONFIG_MAPPING.get(options.get("peft_type"))
    if config_class and (unknown := unusual - {field.name for field in fields(config_class)}):
        raise WeightsError(
            f"{folder}/adapter_config.json sets {some(sorted(unknown))}, which this release of PEFT does not know. "
            "Upgrade PEFT. If that changes no weight, add the adapter with --ignore-unknown-options."
        )


def _needs_peft(saved: dict[str, Tensor], architecture: Architecture, base: Checkpoint) -> bool:
    """Whether an adapter changes a convolution, or single experts where the base has them fused."""
    factors = {f"{match[1]}.weight": t for name, t in saved.items() if (match := _FACTOR.fullmatch(name))}
    if any(len(tensor.shape) != 2 for tensor in factors.values()):
        return True
    return architecture.converts(factors) and not architecture.converts(base.tensors)


def _name_labels(source: Checkpoint, labels: Sequence[str]) -> None:
    """The base's names for its own head's outputs say nothing of the head that the adapter trained."""
    numbered = source.config.get("id2label") or {}
    own = [str(numbered[number]).lower() for number in sorted(numbered, key=int)]
    given = [label.lower() for label in labels]
    if own != given and sorted(own) == sorted(given):
        source.set_config(_with_labels(source.config, list(labels)))


def _refuse_unmergeable(options: dict[str, Any], folder: Path) -> None:
    start = options.get("init_lora_weights", True)
    if start not in (True, False, "gaussian", "eva", "orthogonal", "nora", "mica", "MiCA"):
        raise WeightsError(
            f"{folder} was initialised by {start}, which changes the base, as PiSSA does. Save it with "
            "`path_initial_model_for_weight_conversion`, or add the merged model."
        )
    if options.get("layer_replication"):
        raise WeightsError(f"{folder} sets `layer_replication`, so it has more layers than its base, and no vector.")
    if "lora_parameters" in options or "fine_tune_type" in options:
        raise WeightsError(f"{folder} is an adapter of MLX. Fuse it with `mlx_lm.fuse`, and add the fused model.")
    if options.get("num_virtual_tokens") or options.get("adapter_len"):
        raise WeightsError(
            f"{folder} is prompt tuning ({options.get('peft_type')}): it changes no weight, so it has no vector."
        )


def _adapted_config(
    config: dict[str, Any], options: dict[str, Any], saved: dict[str, Tensor], folder: Path
) -> dict[str, Any]:
    """An adapter has no config of its own, so its head and sizes are worked out from what it saved."""
    from transformers.models.auto import modeling_auto

    heads = getattr(modeling_auto, f"{_HEADS.get(str(options.get('task_type')))}_NAMES", {})
    name = heads.get(config.get("model_type")) or (options.get("auto_mapping") or {}).get("base_model_class")
    text = config.get("text_config") or {}
    if all(re.match(r"model\.(layers|embed_tokens)\.|lm_head\.", key) for key in saved):
        name = heads.get(text.get("model_type")) or name
    if name and (cls := model_class({"architectures": [name]})):
        if cls.config_class.model_type != text.get("model_type") or text["model_type"] == config.get("model_type"):
            config = {**config, "architectures": [name]}
        elif not any("language_model." in key for key in saved):  # It adapts only the text part of a model in parts.
            config = {**text, "architectures": [name]}
    config = _with_trained_tokens(config, options)
    built = architecture_of(config)
    for key, tensor in saved.items():
        expected = built.state.get(built.place(key)[1])
        if expected is None or expected.dim() != 2 or tensor.shape[1:] != tuple(expected.shape[1:]):
            continue
        if (rows := tensor.shape[0]) == expected.shape[0]:
            continue
        if expected.shape[0] == config.get("vocab_size"):
            config = {**config, "vocab_size": rows}
        elif expected.shape[0] == config.get("text_config", {}).get("vocab_size"):
            config = {**config, "text_config": config["text_config"] | {"vocab_size": rows}}
        elif expected.shape[0] == built.model.config.num_labels:
            config = _with_labels(config, [f"LABEL_{number}" for number in range(rows)])
    return config


def _with_trained_tokens(config: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """An adapter that trains only some tokens may save no whole embedding, even if they are new ones."""
    trained = options.get("trainable_token_indices") or options.get("token_indices") or []
    size = config.get("vocab_size", -1)
    numbers = {n for listed in (trained.values() if isinstance(trained, dict) else [trained]) for n in listed}
    while size in numbers:
        size += 1
    return config | {"vocab_size": size} if numbers and size > 0 else config


def _with_labels(config: dict[str, Any], labels: list[str]) -> dict[str, Any]:
    numbered = {str(number): label for number, label in enumerate(labels)}
    return {
        **config,
        "id2label": numbered,
        "label2id": {label: number for number, label in enumerate(labels)},
    }


def _fill(source: Checkpoint, base: Checkpoint, options: dict[str, Any], saved: dict[str, Tensor]) -> None:
    architecture = source.architecture
    folder = source.folder
    whole = tuple(options.get("modules_to_save") or ())
    inherited = counterparts(base, architecture)
    source.tensors = {name: base.tensors[own] for name, own in inherited.items() if architecture.knows(name)}
    factors: dict[str, dict[str, Tensor]] = {}
    for key, tensor in saved.items():
        if match := _FACTOR.fullmatch(key):
            factors.setdefault(match[1], {})[match[2] or match[3]] = tensor
            continue
        source.saved_whole.add(name := _placed(source, key))
        first = architecture.ties.get(name, name)
        # PEFT copies a module that it saves whole. Any other tensor loads into all that is tied to it.
        group = [first, *(alias for alias, other in architecture.ties.items() if other == first)]
        source.tensors |= dict.fromkeys([name] if is_saved_whole(name, whole) else group, tensor)
    if missing := architecture.missing(source.tensors):
        raise WeightsError(
            f"Neither {folder} nor its base has the tensor {some(missing, 3)}. "
            "Name the model that it adapts, or list a new head in `modules_to_save`."
        )
    for name, tensor in source.tensors.items():
        if name in architecture.state and tensor.shape != tuple(architecture.state[name].shape):
            raise _misfit(name, folder)
    for module, pair in factors.items():
        name = _placed(source, f"{module}.weight")
        if pair.keys() != {"A", "B"}:
            raise WeightsError(f"{folder} has only one LoRA factor for {module!r}. Save it again.")
        rank = pair["A"].shape[0]
        if rank != _for_module(options, "rank_pattern", "r", module):
            raise WeightsError(f"The factors of {module!r} in {folder} have rank {rank}, which is not its config's.")
        alpha = _for_module(options, "alpha_pattern", "lora_alpha", module)
        # An expert that is saved by itself has no module of its own in the loaded model.
        own = architecture.model.get_submodule(name.removesuffix(".weight")) if name in architecture.state else None
        lora = LowRank(
            scale=alpha / (math.sqrt(rank) if options.get("use_rslora") else rank),
            module=_module_kind(own),
        )
        if name not in source.tensors or not factors_fit(
            pair["A"].shape, pair["B"].shape, source.tensors[name].shape, lora
        ):
            raise _misfit(name, folder)
        source.lora[name] = (lora, pair["A"], pair["B"])
    source.adapter = AdapterOrigin(
        base_model=options.get("base_model_name_or_path"),
        task_type=options.get("task_type"),
        modules_to_save=whole,
        revision=options.get("revision"),
    )


def _placed(source: Checkpoint, key: str) -> str:
    if ".lora_" in key:
        raise WeightsError(f"{source.folder} has {key!r}, which is no name that PEFT loads. Save it again.")
    if not source.architecture.knows(key):
        raise _misfit(key, source.folder)
    return source.architecture.place(key)[0]


def _misfit(name: str, folder: Path) -> WeightsError:
    return WeightsError(f"The tensor {name!r} of {folder} does not fit the base. Name the model that it adapts.")


def _for_module(options: dict[str, Any], patterns: str, default: str, module: str) -> float:
    for pattern, value in (options.get(patterns) or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return float(value)
    return float(options.get(default, 8))


def _module_kind(module: Any) -> Literal["linear", "conv1d", "embedding"]:
    import torch
    from transformers.pytorch_utils import Conv1D

    return (
        "embedding" if isinstance(module, torch.nn.Embedding) else "conv1d" if isinstance(module, Conv1D) else "linear"
    )
