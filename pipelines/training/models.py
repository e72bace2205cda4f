"""A base model made ready to train: with a head if it is an encoder, and with LoRA if that is asked for."""

import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from pipelines.project.params import Training
from registry.errors import InputError, gist
from registry.files import read_json
from registry.tasks import kind
from registry.values.manifest import TaskSpec
from registry.weights.architecture import Architecture, model_class, quietly


def load_generator(base: Path, device: torch.device, dtype: torch.dtype) -> Any:
    """An encoder-decoder or decoder-only language model."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

    seq2seq = AutoConfig.from_pretrained(base, trust_remote_code=False).is_encoder_decoder
    usual = AutoModelForSeq2SeqLM if seq2seq else AutoModelForCausalLM
    config = read_json(base / "config.json")
    # A model that also sees images has a config in parts, which only its own class takes whole.
    model, loading = _load(("text_config" in config and model_class(config)) or usual, base, device, dtype)
    if loading["missing_keys"]:
        raise InputError("base.model must be a whole encoder-decoder or decoder-only language model, with its head.")
    return model


def load_masked(base: Path, device: torch.device, dtype: torch.dtype) -> tuple[Any, list[str]]:
    """An encoder that fills in masked tokens, and the parameters of its head if the base has lost that."""
    from transformers import AutoModelForMaskedLM

    model, loading = _load(AutoModelForMaskedLM, base, device, dtype)
    model.config.architectures = [type(model).__name__]
    new = {name: parameter for name, parameter in model.named_parameters() if name in loading["missing_keys"]}
    for parameter in (p for p in new.values() if p.dim() == 2 and p.shape[0] == p.shape[1]):
        torch.nn.init.eye_(parameter)
    return model, sorted(new)


def load_classifier(
    base: Path, device: torch.device, dtype: torch.dtype, spec: TaskSpec, training: Training
) -> tuple[Any, list[str]]:
    """An encoder with a new head, and the names of its new modules. The last gives the logits."""
    from transformers import AutoModelForSequenceClassification

    model, loading = _load(
        AutoModelForSequenceClassification,
        base,
        device,
        dtype,
        id2label=dict(enumerate(spec.labels)),
        label2id={label: number for number, label in enumerate(spec.labels)},
        problem_type=kind(spec.kind).problem_type,
        ignore_mismatched_sizes=True,
    )
    model.config.architectures = [type(model).__name__]
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    output = [name for name in linear if not name.startswith(f"{model.base_model_prefix}.")][-1]
    new = {key.rpartition(".")[0] for key in loading["missing_keys"]}
    for parameter in model.get_submodule(output).parameters() if training.head_learning_rate else ():
        torch.nn.init.zeros_(parameter)
    # A pooler, or a head's inner layer, was never trained or trained for something else. It passes its input on.
    for name, module in model.named_modules() if training.identity_pooler else ():
        square = isinstance(module, torch.nn.Linear) and module.in_features == module.out_features
        if square and name != output and (name in new or name.endswith("pooler.dense")):
            new.add(name)
            for parameter in module.parameters():
                if parameter.dim() == 2:
                    torch.nn.init.eye_(parameter)
                else:
                    torch.nn.init.zeros_(parameter)
    return model, [*sorted(new - {output}), output]


def with_lora(model: Any, training: Training, head: Sequence[str]) -> Any:
    """The model wrapped by PEFT. The modules of a head are trained in full."""
    from peft import LoraConfig, get_peft_model

    if type(model).__name__.endswith("ForMaskedLM"):
        task_type = None
    elif head:
        task_type = "SEQ_CLS"
    else:
        task_type = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    config = LoraConfig(
        task_type=task_type,
        r=training.lora.rank,
        lora_alpha=training.lora.alpha,
        lora_dropout=training.lora.dropout,
        target_modules=_lora_targets(model, training, head),
        # PEFT itself saves a module named `classifier`, and would wrap its parts a second time.
        modules_to_save=[name for name in head if not name.startswith("classifier.")] or None,
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it right by itself.
            return get_peft_model(model, config)
    except ValueError as error:
        if isinstance(training.lora.targets, tuple):
            raise InputError(f"training.lora.targets does not fit the base: {gist(error)}") from None
        raise InputError(
            f"LoRA's usual layers do not fit the base: {gist(error)} Set `training.method` to `full`."
        ) from None


def _lora_targets(model: Any, training: Training, head: Sequence[str]) -> list[str] | str | None:
    """The modules to adapt, as PEFT takes them."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL_TARGETS

    wanted = training.lora.targets
    if isinstance(wanted, tuple):
        return list(wanted)
    if _has_layers_that_peft_refuses(model) and (plain := _plain_layers(model)):
        return plain
    if wanted is None:
        return None if model.config.model_type in USUAL_TARGETS else "all-linear"
    if head or type(model).__name__.endswith("ForMaskedLM"):
        body = model.base_model.named_modules(prefix=model.base_model_prefix)
        return [name for name, part in body if isinstance(part, torch.nn.Linear) and name not in head]
    return wanted


def _has_layers_that_peft_refuses(model: Any) -> bool:
    """Fused experts are no plain layers, and a state-space block reads some weights without calling them."""
    return any(part.dim() == 3 and "conv" not in name for name, part in model.named_parameters()) or any(
        "A_log" in name for name, _ in model.named_parameters()
    )


def _plain_layers(model: Any) -> list[str]:
    """The projections of attention, and those into a state-space block."""
    linear = [name for name, part in model.named_modules() if type(part) is torch.nn.Linear]
    return [name for name in linear if re.search(r"(^|\.)([qkv]_proj|qkv_proj|in_proj(_qkvz?)?)$", name)]


def cast_frozen_layers(model: torch.nn.Module) -> None:
    """Keep frozen weights in bf16. Autocast would otherwise convert each again in every pass."""
    from transformers.pytorch_utils import Conv1D

    for module in model.modules():
        if isinstance(module, torch.nn.Linear | Conv1D) and not module.weight.requires_grad:
            module.weight = torch.nn.Parameter(module.weight.bfloat16(), requires_grad=False)


def with_checkpointing(model: Any, dropout: bool) -> None:
    """Recompute activations rather than keep them. That works only in training mode, so dropout is zeroed instead."""
    try:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    except ValueError as error:
        raise InputError(f"training.gradient_checkpointing: {gist(error)}") from None
    for module in () if dropout else model.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and ("drop" in name or (name == "p" and "Dropout" in type(module).__name__)):
                setattr(module, name, 0.0)


def in_memory(model: Any, saved: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A checkpoint's tensors as a loaded model has them, such as with its experts fused."""
    architecture = Architecture(model)
    groups = defaultdict[str, dict[str, torch.Tensor]](dict)
    for name, tensor in saved.items():
        groups[architecture.place(name)[1]][name] = tensor
    converted = (architecture.converted(group) if architecture.converts(group) else group for group in groups.values())
    return {name: tensor for group in converted for name, tensor in group.items()}


def _load(cls: Any, base: Path, device: torch.device, dtype: torch.dtype, **options: Any) -> tuple[Any, dict[str, Any]]:
    # On a CPU, the backward pass of fused attention takes a fifth of a step.
    attention = "eager" if device.type == "cpu" else None
    try:
        with quietly():
            loaded: tuple[Any, dict[str, Any]] = cls.from_pretrained(
                base,
                dtype=dtype,
                trust_remote_code=False,
                output_loading_info=True,
                attn_implementation=attention,
                use_kernels=False,  # On a GPU they would be fetched from the Hub.
                **options,
            )
    except ValueError as error:
        raise InputError(f"base.model cannot be trained for this task: {gist(error)}") from None
    return loaded
