"""A base model made ready to train: with a head if it is an encoder, and with LoRA if that is asked for."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from pipelines.project.params import Training
from registry.errors import InputError, gist
from registry.interface import quietly


def load_generator(base: Path, device: torch.device) -> Any:
    """An encoder-decoder or decoder-only language model."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

    seq2seq = AutoConfig.from_pretrained(base, trust_remote_code=False).is_encoder_decoder
    model, loading = _load(AutoModelForSeq2SeqLM if seq2seq else AutoModelForCausalLM, base, device)
    if loading["missing_keys"]:
        raise InputError("base.model must be a whole encoder-decoder or decoder-only language model, with its head.")
    return model


def load_classifier(base: Path, device: torch.device, labels: Sequence[str]) -> tuple[Any, list[str]]:
    """An encoder with a new head, and the names of its new modules. The last, which gives the logits, is zero."""
    from transformers import AutoModelForSequenceClassification

    model, loading = _load(
        AutoModelForSequenceClassification,
        base,
        device,
        id2label=dict(enumerate(labels)),
        label2id={label: number for number, label in enumerate(labels)},
        problem_type="single_label_classification",
        ignore_mismatched_sizes=True,
    )
    model.config.architectures = [type(model).__name__]
    output = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)][-1]
    for parameter in model.get_submodule(output).parameters():
        torch.nn.init.zeros_(parameter)
    return model, [*sorted({key.rpartition(".")[0] for key in loading["missing_keys"]} - {output}), output]


def with_lora(model: Any, training: Training, head: Sequence[str]) -> Any:
    """The model wrapped by PEFT. The modules of a head are trained in full."""
    from peft import LoraConfig, get_peft_model
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL_TARGETS

    usual = None if model.config.model_type in USUAL_TARGETS else "all-linear"
    config = LoraConfig(
        task_type="SEQ_CLS" if head else "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
        r=training.lora.rank,
        lora_alpha=training.lora.alpha,
        lora_dropout=training.lora.dropout,
        target_modules=list(training.lora.targets) if training.lora.targets else usual,
        # PEFT itself saves a module named `classifier`, and would wrap its parts a second time.
        modules_to_save=[name for name in head if not name.startswith("classifier.")] or None,
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it right by itself.
            return get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"training.lora.targets does not fit the base: {gist(error)}") from None


def cast_frozen_layers(model: torch.nn.Module) -> None:
    """Keep frozen weights in bf16. Autocast would otherwise convert each again in every pass."""
    from transformers.pytorch_utils import Conv1D

    for module in model.modules():
        if isinstance(module, torch.nn.Linear | Conv1D) and not module.weight.requires_grad:
            module.weight = torch.nn.Parameter(module.weight.bfloat16(), requires_grad=False)


def _load(cls: Any, base: Path, device: torch.device, **options: Any) -> tuple[Any, dict[str, Any]]:
    # On a CPU, the backward pass of fused attention takes a fifth of a step.
    attention = "eager" if device.type == "cpu" else None
    try:
        with quietly():
            loaded: tuple[Any, dict[str, Any]] = cls.from_pretrained(
                base,
                dtype=torch.float32,
                trust_remote_code=False,
                output_loading_info=True,
                attn_implementation=attention,
                **options,
            )
    except ValueError as error:
        raise InputError(f"base.model cannot be trained for this task: {gist(error)}") from None
    return loaded
