"""A model, its optimiser, and one step of training."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from pipelines.project.bases import is_encoder
from pipelines.project.params import FloatName, Training
from pipelines.project.precision import TORCH_TYPES, autocast, for_training, of_frozen_weights
from pipelines.training.allocator import reuse_freed_memory
from pipelines.training.devices import Devices, gathered, placed_like
from pipelines.training.head import Embedded, refitted, with_new_labels
from pipelines.training.head_rows import HeadRows
from pipelines.training.lora import merge_on_the_fly
from pipelines.training.models import (
    ResidentBase,
    cast_frozen_layers,
    in_memory,
    load_classifier,
    load_generator,
    load_masked,
    with_checkpointing,
    with_lora,
)
from pipelines.training.passes import Passes
from registry.errors import InputError
from registry.tasks.base import Row
from registry.tasks.encoded import Encoded
from registry.tasks.examples import Example
from registry.tasks.labelled import Labelled
from registry.tasks.loading import load_tokenizer
from registry.tasks.model import TaskModel
from registry.tasks.runner import Batch, Runner
from registry.values.manifest import TaskSpec
from registry.weights.device import best_device
from registry.weights.tensor import Tensor

_TEXT = TaskSpec(kind="lm")


class Learner:
    """A base model in training, with its optimiser. `precision` overrides what the training's own comes to here."""

    def __init__(
        self, base: ResidentBase, training: Training, spec: TaskSpec = _TEXT, precision: FloatName | None = None
    ) -> None:
        self.training = training
        self.device = best_device() if training.shard else base.resident.device
        self.devices = Devices(training, self.device)
        self.precision = precision or for_training(training.precision, self.device)
        if not self.devices.is_remote:
            reuse_freed_memory()
        self.restored: list[str] = []
        """The parameters of a masked language model's head, if the base has lost it."""
        tokenizer = load_tokenizer(base.draft.source.folder)
        model, head = self._load(base, spec)
        if head:
            positions = Runner(model, tokenizer).head_tokens
            tokenizer.model_max_length = min(spec.input_tokens, positions or spec.input_tokens)
        new = [f"{name}.{leaf}" for name in head for leaf, _ in model.get_submodule(name).named_parameters()]
        self.head_start = {name: gathered(model.get_parameter(name)).float().clone() for name in (*new, *self.restored)}
        self.saved = self._made_trainable(model, head, base)
        forward = self.devices.prepare(model)
        self.runner = Runner(model, tokenizer, forward, is_whole=self.devices.count == 1)
        self.runner.never_waits = self.devices.is_remote
        self.model = TaskModel(self.runner, spec)
        self.passes = Passes(self.model, training, self.precision, self.devices)
        most_tokens = self.runner.tokens_per_pass
        self.runner.tokens_per_pass = self.devices.least(min(most_tokens, training.tokens_per_pass or most_tokens))
        self.parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.output = model.get_submodule(head[-1]) if head else None
        """The layer that gives a new head's logits."""
        self.new_labels = torch.full((len(spec.labels),), bool(head))
        """Marks the labels whose rows of the head are still to be fitted."""
        output = self._parameters_in(head[-1:]) | set(self.restored)
        fixed = self._parameters_in(head[:-1]) if training.identity_pooler else set()
        self._output_parameters = [parameter for name, parameter in self.parameters.items() if name in output]
        body = [parameter for name, parameter in self.parameters.items() if name not in output | fixed]
        head_scale = (training.head_learning_rate or training.learning_rate) / training.learning_rate
        groups = [{"params": body, "lr_scale": 1}, {"params": self._output_parameters, "lr_scale": head_scale}]
        self.optimizer = torch.optim.AdamW(groups, weight_decay=0, fused=True)
        if self.devices.number:
            torch.manual_seed(training.seed + self.devices.number)  # Each process has its own dropout.

    def _load(self, base: ResidentBase, spec: TaskSpec) -> tuple[Any, list[str]]:
        """The base in the form that the task needs, and the names of a new classification head's modules."""
        training = self.training
        frozen = of_frozen_weights(self.precision, base.draft.manifest, base.resident)
        dtype = TORCH_TYPES[frozen if training.method == "lora" else "fp32"]
        # Seeded on the CPU, so that every run of a series starts from the same head.
        torch.manual_seed(training.seed)
        if not is_encoder(base.config):
            return load_generator(base, dtype), []
        if spec.labels:
            return load_classifier(base, dtype, spec, training)
        model, self.restored = load_masked(base, dtype)
        return model, []

    def _made_trainable(self, model: Any, head: Sequence[str], base: ResidentBase) -> Any:
        """Prepare a model for the chosen method and precision, and return what is to be saved of it."""
        training = self.training
        torch.manual_seed(training.seed)  # Every run of a series starts from the same LoRA factors.
        saved = with_lora(model, training, head) if training.method == "lora" else model
        for name in self.restored:
            model.get_parameter(name).requires_grad_(True)
        if self.precision != "fp32":
            cast_frozen_layers(model, TORCH_TYPES[self.precision])
        for parameter in model.parameters():
            if parameter.requires_grad:
                base.resident.unshare(parameter)
                parameter.data = parameter.data.float()
        has_lora_dropout = training.dropout and training.lora.dropout
        if training.gradient_checkpointing:
            with_checkpointing(model, training.dropout)
        elif is_encoder(base.config) and self.precision == "fp32" and not has_lora_dropout:
            merge_on_the_fly(model)
        return saved

    def _parameters_in(self, modules: Sequence[str]) -> set[str]:
        """The names of some modules' trained parameters."""
        return {name for name in self.parameters if _stored_name(name).rpartition(".")[0] in modules}

    @torch.no_grad()
    def start_from(self, parent: Mapping[str, Tensor]) -> None:
        """Take over a vector's values: for LoRA its very factors, so that the rank does not grow along a chain."""
        everything = self.runner.model.named_parameters(remove_duplicate=False)
        trained = {_stored_name(name): p for name, p in everything if p.requires_grad}
        values = {name: torch.from_numpy(tensor.whole().astype("float32")) for name, tensor in parent.items()}
        values = in_memory(self.runner.model, values) if self.training.method == "full" else values
        if any(name not in trained or trained[name].shape != value.shape for name, value in values.items()):
            raise InputError(
                "The vector to start from was trained with another method or rank. "
                "Train all the periods together, or set `training.start` to `base`."
            )
        self.new_labels.fill_(False)
        for name, value in values.items():
            if value.isnan().any():
                self.new_labels = value.reshape(len(value), -1)[:, 0].isnan()
            trained[name].copy_(placed_like(trained[name], value.nan_to_num(0)))

    @torch.no_grad()
    def fit_new_labels(self, rows: Sequence[Row]) -> None:
        """Fit the head's rows for the new labels to what the encoder makes of these texts now."""
        assert isinstance(self.model.kind, Labelled)
        self._set_head(with_new_labels(self.model.kind, self._head(), self.new_labels, self._embedded(rows)))

    @torch.no_grad()
    def refit_head(self, rows: HeadRows) -> None:
        """Replace the head by one that is fitted to what the encoder makes of these texts now."""
        assert isinstance(self.model.kind, Labelled)
        validation = self._embedded(rows.validation) if rows.validation else None
        self._set_head(refitted(self.model.kind, self._embedded(rows.rows), rows.ages, validation, self._head()))

    @torch.no_grad()
    def fit_word_frequencies(self, examples: Sequence[Example]) -> None:
        """Start a restored head from how common each token is, so that the encoder need not learn that."""
        bias = self.runner.model.get_output_embeddings().bias
        if bias is not None and bias.requires_grad:
            counts = torch.tensor([token for e in examples for token in (*e.source, *e.target)]).bincount(
                minlength=len(bias)
            )
            counts[[self.runner.mask_token, *self.runner.framed([])]] = 0
            bias.copy_(placed_like(bias, (counts + 0.02).log()))

    def offset_logits(self, offsets: Sequence[float]) -> None:
        """Add these to a head's logits in training, so that it does not learn what they explain."""
        added = torch.tensor(offsets, device=self.device)
        if self.output:
            self.output.register_forward_hook(lambda _, __, logits: logits + added)

    def step(self, examples: Sequence[Example], learning_rate: float) -> torch.Tensor:
        """One update on the mean loss of the target tokens, however many processes share the examples.

        Returns this process's part of that loss, still on the device.
        """
        loss = self.passes(examples)
        scaler = self.passes.scaler
        scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_([p for group in self.optimizer.param_groups for p in group["params"]], 1.0)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["lr_scale"]
        scaler.step(self.optimizer)
        scaler.update()
        return loss

    def loss(self, examples: Sequence[Example]) -> float:
        """The mean loss of these examples' target tokens."""
        with self._evaluating():
            losses = Encoded(examples).outputs(self.runner, partial(self.model.kind.losses, self.runner))
        return float(losses.sum()) / sum(example.scored_count for example in examples)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self.runner.model.eval()
        with torch.no_grad(), autocast(self.precision, self.device):
            yield

    def _embedded(self, rows: Sequence[Row]) -> Embedded:
        kind = self.model.kind
        assert isinstance(kind, Labelled) and self.output
        examples = kind.examples(self.model, rows)
        if self.training.balance:
            examples = kind.balanced(examples, self.training.balance)
        noted: list[torch.Tensor] = []

        def features(batch: Batch) -> torch.Tensor:
            self.runner.head(batch)
            return noted.pop()

        with self._evaluating(), self.output.register_forward_pre_hook(lambda _, given: noted.append(given[0].clone())):
            found = torch.from_numpy(Encoded(examples).outputs(self.runner, features))
        return Embedded(examples, found, kind.truth(self.model.spec.labels, rows))

    def _head(self) -> torch.Tensor:
        weight, *bias = map(gathered, self._output_parameters)
        return torch.column_stack([weight, *(bias or [torch.zeros(len(weight))])])

    def _set_head(self, head: torch.Tensor) -> None:
        for parameter, value in zip(self._output_parameters, (head[:, :-1], head[:, -1]), strict=False):
            parameter.copy_(placed_like(parameter, value.contiguous()))


def _stored_name(parameter: str) -> str:
    """What a vector calls a trained parameter, without PEFT's wrappers."""
    name = re.sub(r"\.lora_(?:embedding_)?([AB])\.default(\.weight)?$", r".weight/\1", parameter)
    return name.replace(".modules_to_save.default", "")
