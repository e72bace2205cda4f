"""A base model made ready to train: with a head if it is an encoder, and with LoRA if that is asked for."""

import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from pipelines.project.params import Training
from registry.errors import InputError, gist
from registry.tasks import kind
from registry.values.documents import parse_json
from registry.values.manifest import TaskSpec
from registry.weights.architecture import LOADING, Architecture, model_class, quietly
from registry.weights.device import best_device, free_bytes
from registry.weights.ingest.draft import Draft
from registry.weights.merge.resident import Resident, State


class ResidentBase(NamedTuple):
    """A base, with the place on the device where its tensors are kept."""

    draft: Draft
    resident: Resident

    @property
    def config(self) -> dict[str, Any]:
        """The base's `config.json`."""
        return self.draft.source.config


def load_generator(base: ResidentBase, dtype: torch.dtype) -> Any:
    """An encoder-decoder or decoder-only language model."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING

    config = _config(base)
    usual = MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING if config.is_encoder_decoder else MODEL_FOR_CAUSAL_LM_MAPPING
    # A model that also sees images has a config in parts, which only its own class takes whole.
    own = "text_config" in base.config and model_class(base.config)
    model, missing = _load({type(config): own} if own else usual, config, base, dtype)
    if missing:
        raise InputError("base.model must be a whole encoder-decoder or decoder-only language model, with its head.")
    if settings := base.draft.source.files.get("generation_config.json"):
        model.generation_config = type(model.generation_config).from_dict(parse_json(settings, "generation_config"))
    return model


def load_masked(base: ResidentBase, dtype: torch.dtype) -> tuple[Any, list[str]]:
    """An encoder that fills in masked tokens, and the parameters of its head if the base has lost that."""
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    model, missing = _load(MODEL_FOR_MASKED_LM_MAPPING, _config(base), base, dtype)
    model.config.architectures = [type(model).__name__]
    new = {name: parameter for name, parameter in model.named_parameters() if name in missing}
    for parameter in (p for p in new.values() if p.dim() == 2 and p.shape[0] == p.shape[1]):
        torch.nn.init.eye_(parameter)
    return model, sorted(new)


def load_classifier(
    base: ResidentBase, dtype: torch.dtype, spec: TaskSpec, training: Training
) -> tuple[Any, list[str]]:
    """An encoder with a new head, and the names of its new modules. The last gives the logits."""
    from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

    config = _config(
        base,
        id2label=dict(enumerate(spec.labels)),
        label2id={label: number for number, label in enumerate(spec.labels)},
        problem_type=kind(spec.kind).problem_type,
    )
    if training.pooling:
        if not hasattr(config, "classifier_pooling"):
            raise InputError(f"A {config.model_type} classifier has no choice of pooling. Remove `training.pooling`.")
        config.classifier_pooling = training.pooling
    model, missing = _load(MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, config, base, dtype, ignore_mismatched_sizes=True)
    model.config.architectures = [type(model).__name__]
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    output = [name for name in linear if not name.startswith(f"{model.base_model_prefix}.")][-1]
    new = {key.rpartition(".")[0] for key in missing}
    for parameter in model.get_submodule(output).parameters() if training.head_learning_rate else ():
        base.resident.unshare(parameter)
        torch.nn.init.zeros_(parameter)
    # A pooler, or a head's inner layer, was never trained or trained for something else. It passes its input on.
    for name, module in model.named_modules() if training.identity_pooler else ():
        square = isinstance(module, torch.nn.Linear) and module.in_features == module.out_features
        if square and name != output and (name in new or name.endswith("pooler.dense")):
            new.add(name)
            for parameter in module.parameters():
                base.resident.unshare(parameter)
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


def cast_frozen_layers(model: Any, dtype: torch.dtype) -> None:
    """Give frozen layers a 16-bit copy of their weights, if there is room. Autocast would make it in every pass."""
    from transformers.pytorch_utils import Conv1D

    if free_bytes(model.device) < 4 * model.num_parameters():
        return
    for module in model.modules():
        if isinstance(module, torch.nn.Linear | Conv1D) and not module.weight.requires_grad:
            module.weight = torch.nn.Parameter(module.weight.to(dtype), requires_grad=False)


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


def _config(base: ResidentBase, **changes: Any) -> Any:
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(base.draft.source.folder, trust_remote_code=False, **changes)
    except ValueError as error:
        raise InputError(f"base.model cannot be trained for this task: {gist(error)}") from None


def _load(classes: Any, config: Any, base: ResidentBase, dtype: torch.dtype, **options: Any) -> tuple[Any, set[str]]:
    """The model of the class for a config, around the base's resident tensors, and the names of those that it lacks."""
    if type(config) not in classes:
        raise InputError(f"base.model cannot be trained for this task: transformers has no such {config.model_type}.")
    missing: set[str] = set()
    generator = torch.get_rng_state()

    def from_pretrained(state: State) -> Any:
        torch.set_rng_state(generator)
        with LOADING, quietly():
            model, loading = classes[type(config)].from_pretrained(
                None,
                config=config,
                state_dict=state,
                dtype=dtype,
                output_loading_info=True,
                # On a CPU, the backward pass of fused attention takes a fifth of a step.
                attn_implementation="eager" if best_device().type == "cpu" else None,
                use_kernels=False,  # On a GPU they would be fetched from the Hub.
                **options,
            )
        missing.update(loading["missing_keys"])
        return model

    return base.resident.build(from_pretrained, base.draft, {name: name for name in base.draft.tensors}, dtype), missing
