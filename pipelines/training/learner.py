"""A model, its optimiser, and one step of training."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from pipelines.params import Training
from pipelines.precision import autocast, uses_bf16
from registry.errors import InputError, gist
from registry.tasks.loading import best_device, load_tokenizer
from registry.tasks.runner import Example, Runner, batches
from registry.weights.architecture import quietly

_PADDING_ON_CPU = 128
"""More tokens of padding than this cost a CPU more than another pass does."""


class Learner:
    def __init__(self, base: Path, training: Training) -> None:
        self.training, self.device = training, best_device()
        model = _load(base, self.device)
        # Seeded here, on the CPU, so that every run of a series starts from the same LoRA factors.
        torch.manual_seed(training.seed)
        self.saved = _with_lora(model, training) if training.method == "lora" else model
        if uses_bf16(training.precision):
            _cast_frozen_layers(model)
        self.runner = Runner(model.to(self.device), load_tokenizer(base))
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.optimizer = torch.optim.AdamW(self.parameters.values(), weight_decay=0, fused=True)

    def step(self, examples: Sequence[Example], learning_rate: float) -> float:
        """One update on the mean loss of the target tokens.

        Accumulation exists to save memory, so small batches are joined for as long as they fit in one pass.
        """
        self.runner.model.train(self.training.dropout)
        tokens, total = sum(len(example.target) for example in examples), torch.zeros((), device=self.device)
        for batch in self._passes(examples):
            with autocast(self.training.precision):
                loss = -self.runner.log_likelihoods(batch).sum() / tokens
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(self.parameters.values(), 1.0)
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(total)

    @torch.no_grad()
    def loss(self, examples: Sequence[Example]) -> float:
        self.runner.model.eval()
        with autocast(self.training.precision):
            total = sum(float(self.runner.log_likelihoods(batch).sum()) for batch in self._passes(examples))
        return -total / sum(len(example.target) for example in examples)

    def save(self, folder: Path, base_name: str | None, revision: str | None) -> None:
        """An ordinary checkpoint or adapter."""
        with quietly():
            if self.training.method == "full":
                self.saved.save_pretrained(folder)
                return
            config = self.saved.peft_config["default"]
            config.base_model_name_or_path, config.revision = base_name, revision
            self.saved.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)

    def save_state(self, path: Path, notes: dict[str, str]) -> None:
        tensors = {"random/cpu": torch.get_rng_state()}
        if self.device.type == "cuda":
            tensors["random/cuda"] = torch.cuda.get_rng_state()
        for name, parameter in self.parameters.items():
            state = {"value": parameter.detach(), **self.optimizer.state[parameter]}
            tensors |= {f"{field}/{name}": value.contiguous() for field, value in state.items()}
        save_file(tensors, path, notes)

    @torch.no_grad()
    def load_state(self, path: Path) -> None:
        for key, value in load_file(path).items():
            field, _, name = key.partition("/")
            if field == "value":
                self.parameters[name].copy_(value)
            elif field != "random":
                self.optimizer.state[self.parameters[name]][field] = value.to(self.device, copy=True)
            elif name == self.device.type:
                (torch.cuda.set_rng_state if name == "cuda" else torch.set_rng_state)(value)

    def _passes(self, examples: Sequence[Example]) -> list[list[Example]]:
        lengths = [example.length for example in examples]
        padding = _PADDING_ON_CPU if self.device.type == "cpu" else None
        groups = batches(lengths, self.training.tokens_per_pass, self.training.batch_size, padding)
        return [[examples[number] for number in group] for group in groups]


def _load(base: Path, device: torch.device) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

    # On a CPU, the backward pass of fused attention takes a fifth of a step.
    attention = "eager" if device.type == "cpu" else None
    try:
        with quietly():
            seq2seq = AutoConfig.from_pretrained(base, trust_remote_code=False).is_encoder_decoder
            cls = AutoModelForSeq2SeqLM if seq2seq else AutoModelForCausalLM
            model, loading = cls.from_pretrained(
                base,
                dtype=torch.float32,
                trust_remote_code=False,
                output_loading_info=True,
                attn_implementation=attention,
            )
    except ValueError as error:
        raise InputError(f"params.yaml: base.model is not a model that generates text: {gist(error)}") from None
    if loading["missing_keys"] or not (seq2seq or getattr(model.config, "is_decoder", True)):
        raise InputError("params.yaml: base.model must be a whole encoder-decoder or decoder-only language model.")
    return model


def _with_lora(model: Any, training: Training) -> Any:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type="SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
        r=training.lora.rank,
        lora_alpha=training.lora.alpha,
        lora_dropout=training.lora.dropout,
        target_modules=training.lora.targets and list(training.lora.targets),
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it right by itself.
            return get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"params.yaml: training.lora.targets does not fit the base: {gist(error)}") from None


def _cast_frozen_layers(model: torch.nn.Module) -> None:
    """Autocast would otherwise convert each frozen weight again in every pass."""
    from transformers.pytorch_utils import Conv1D

    for module in model.modules():
        if isinstance(module, torch.nn.Linear | Conv1D) and not module.weight.requires_grad:
            module.weight = torch.nn.Parameter(module.weight.bfloat16(), requires_grad=False)
