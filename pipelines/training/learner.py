"""A model, its optimiser, and one step of training."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from pipelines.project.bases import is_encoder
from pipelines.project.params import Training
from pipelines.training.allocator import reuse_freed_memory
from pipelines.training.devices import Devices, gathered, placed_like
from pipelines.training.head import Embedded, refitted, with_new_labels
from pipelines.training.head_rows import HeadRows
from pipelines.training.lora import merge_on_the_fly
from pipelines.training.models import (
    cast_frozen_layers,
    in_memory,
    load_classifier,
    load_generator,
    load_masked,
    with_checkpointing,
    with_lora,
)
from pipelines.training.precision import uses_bf16
from registry.errors import InputError
from registry.files import new_file, read_json
from registry.tasks.base import Row
from registry.tasks.cutting import batches
from registry.tasks.examples import Example
from registry.tasks.labelled import Labelled
from registry.tasks.loading import load_tokenizer
from registry.tasks.model import TaskModel
from registry.tasks.runner import Runner
from registry.values.manifest import TaskSpec
from registry.weights.architecture import quietly
from registry.weights.layouts import HEAD_START, MODEL_CONFIG
from registry.weights.tensor import Tensor

_TEXT = TaskSpec(kind="lm")
_PADDING_ON_CPU = 64
"""More tokens of padding than this cost a CPU more than another pass does."""


class Learner:
    """A base model in training, with its optimiser."""

    def __init__(self, base: Path, training: Training, spec: TaskSpec = _TEXT) -> None:
        self.training = training
        self.devices = Devices(training)
        self.device = self.devices.device
        self.is_remote = self.device.type != "cpu"
        """Whether reading a result makes the host wait for a device."""
        if not self.is_remote:
            reuse_freed_memory()
        self.restored: list[str] = []
        """The parameters of a masked language model's head, if the base has lost it."""
        config = read_json(base / "config.json")
        tokenizer = load_tokenizer(base)
        model, head = self._load(base, config, spec)
        if head:
            positions = Runner(model, tokenizer).head_tokens
            tokenizer.model_max_length = min(spec.input_tokens, positions or spec.input_tokens)
        new = [f"{name}.{leaf}" for name in head for leaf, _ in model.get_submodule(name).named_parameters()]
        self.head_start = {name: model.get_parameter(name).detach().float().clone() for name in (*new, *self.restored)}
        self.saved = self._made_trainable(model, head, is_encoder(config))
        self.forward = self.devices.prepare(model)
        self.runner = Runner(model, tokenizer, self.forward)
        self.model = TaskModel(self.runner, spec)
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

    def _load(self, base: Path, config: dict[str, Any], spec: TaskSpec) -> tuple[Any, list[str]]:
        """The base in the form that the task needs, and the names of a new classification head's modules."""
        training = self.training
        # A frozen base that is stored in bf16 never has to be any wider.
        is_narrow = training.method == "lora" and "bfloat16" in (config.get("dtype"), config.get("torch_dtype"))
        dtype = torch.bfloat16 if is_narrow and uses_bf16(training.precision) else torch.float32
        # Seeded on the CPU, so that every run of a series starts from the same head.
        torch.manual_seed(training.seed)
        if not is_encoder(config):
            return load_generator(base, self.device, dtype), []
        if spec.labels:
            return load_classifier(base, self.device, dtype, spec, training)
        model, self.restored = load_masked(base, self.device, dtype)
        return model, []

    def _made_trainable(self, model: Any, head: Sequence[str], encoder: bool) -> Any:
        """Prepare a model for the chosen method and precision, and return what is to be saved of it."""
        training = self.training
        torch.manual_seed(training.seed)  # Every run of a series starts from the same LoRA factors.
        saved = with_lora(model, training, head) if training.method == "lora" else model
        for name in self.restored:
            model.get_parameter(name).requires_grad_(True)
        if uses_bf16(training.precision):
            cast_frozen_layers(model)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
        has_lora_dropout = training.dropout and training.lora.dropout
        if training.gradient_checkpointing:
            with_checkpointing(model, training.dropout)
        elif encoder and not (uses_bf16(training.precision) or has_lora_dropout):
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
        weight, *bias = map(gathered, self._output_parameters)
        head = torch.column_stack([weight, *(bias or [torch.zeros(len(weight))])])
        self._set_head(with_new_labels(self.model.kind, head, self.new_labels, self._embedded(rows)))

    @torch.no_grad()
    def refit_head(self, rows: HeadRows) -> None:
        """Replace the head by one that is fitted to what the encoder makes of these texts now."""
        assert isinstance(self.model.kind, Labelled)
        validation = self._embedded(rows.validation) if rows.validation else None
        self._set_head(refitted(self.model.kind, self._embedded(rows.rows), rows.ages, validation))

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

        Returns this process's part of that loss, still on the device. Accumulation exists to save memory, so small
        batches are joined for as long as they fit in one pass.
        """
        devices = self.devices
        accelerator = self.devices.accelerator
        self.runner.model.train(self.training.dropout or self.training.gradient_checkpointing)
        tokens = sum(e.weight * len(e.scored) for e in examples)
        total = torch.zeros((), device=self.device)
        passes = self._own_passes(examples)
        for number, batch in enumerate(passes, 1):
            weights = torch.tensor([example.weight for example in batch]).to(self.device, non_blocking=True)
            with devices.accumulating(self.forward, last=number == len(passes)):
                with accelerator.autocast():
                    loss = (weights * self.model.kind.losses(self.model, batch)).sum() / tokens
                accelerator.backward(loss * devices.count)  # Gradients are averaged over the processes.
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_([p for group in self.optimizer.param_groups for p in group["params"]], 1.0)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["lr_scale"]
        self.optimizer.step()
        self.runner.model.zero_grad()
        return total

    @torch.no_grad()
    def loss(self, examples: Sequence[Example]) -> float:
        """The mean loss of these examples' target tokens."""
        self.runner.model.eval()
        with self.devices.accelerator.autocast():
            total = sum(float(self.model.kind.losses(self.model, batch).sum()) for batch in self._passes(examples))
        return total / sum(len(example.scored) for example in examples)

    def save(self, folder: Path, base_name: str | None, revision: str | None) -> None:
        """Write an ordinary checkpoint or adapter. A new head comes with its labels, its start and its tokenizer."""
        state = self._whole_state() if self.training.shard else None
        with quietly(), self.devices.first_writes() as writes:
            if not writes:
                return
            if self.training.method == "full":
                self.saved.save_pretrained(folder, state_dict=state)
            else:
                config = self.saved.peft_config["default"]
                config.base_model_name_or_path = base_name
                config.revision = revision
                self.saved.save_pretrained(folder, save_embedding_layers=False)
                (folder / "README.md").unlink(missing_ok=True)
            if self.restored and self.training.method == "lora":  # PEFT saves only whole modules, and this is tied.
                own = {f"base_model.model.{name}": gathered(self.parameters[name]) for name in self.restored}
                path = folder / "adapter_model.safetensors"
                save_file(load_file(path) | own, path, {"format": "pt"})
            if self.head_start or self.runner.masked:
                save_file(self.head_start, folder / HEAD_START)
                self.runner.tokenizer.save_pretrained(folder)
                if self.training.method == "lora":
                    self.runner.model.config.to_json_file(folder / MODEL_CONFIG)

    def save_state(self, path: Path, notes: dict[str, str]) -> None:
        """Write all that resuming needs. accelerate's own checkpoints are pickles, so this is a safetensors file."""
        own = torch.cuda.get_rng_state() if self.device.type == "cuda" else torch.get_rng_state()
        tensors = {f"random/{self.device.type}": self.devices.accelerator.gather(own.to(self.device)).cpu()}
        for name, parameter in self.parameters.items():
            state = {"value": parameter, **self.optimizer.state[parameter]}
            tensors |= {f"{field}/{name}": self.devices.for_the_first(value) for field, value in state.items()}
        with self.devices.first_writes() as writes:
            if writes:
                with new_file(path) as temporary:
                    save_file(tensors, temporary, notes)

    @torch.no_grad()
    def load_state(self, path: Path) -> None:
        """Take up what `save_state` wrote, even with another number of processes."""
        for key, value in load_file(path).items():
            field, _, name = key.partition("/")
            if field == "value":
                self.parameters[name].copy_(placed_like(self.parameters[name], value))
            elif field != "random":
                self.optimizer.state[self.parameters[name]][field] = placed_like(self.parameters[name], value)
            elif name == self.device.type:
                generator = torch.cuda if name == "cuda" else torch
                states = value.split(len(generator.get_rng_state()))
                generator.set_rng_state(states[self.devices.number % len(states)].clone())

    def _embedded(self, rows: Sequence[Row]) -> Embedded:
        kind = self.model.kind
        assert isinstance(kind, Labelled) and self.output
        examples = kind.examples(self.model, rows)
        if self.training.balance:
            examples = kind.balanced(examples, self.training.balance)
        groups = batches([example.length for example in examples], self.training.tokens_per_pass)
        features: list[torch.Tensor] = []
        self.runner.model.eval()
        noting = self.output.register_forward_pre_hook(lambda _, given: features.append(given[0].float().cpu()))
        with noting, self.devices.accelerator.autocast():
            for group in groups:
                self.runner.head([examples[number].source for number in group])
        places = torch.tensor(list(chain(*groups))).argsort()
        return Embedded(examples, torch.cat(features)[places], kind.truth(self.model.spec.labels, rows))

    def _set_head(self, head: torch.Tensor) -> None:
        for parameter, value in zip(self._output_parameters, (head[:, :-1], head[:, -1]), strict=False):
            parameter.copy_(placed_like(parameter, value.contiguous()))

    def _whole_state(self) -> dict[str, torch.Tensor]:
        """Tied tensors stay one."""
        state = self.runner.model.state_dict(keep_vars=True)
        whole = {
            key: self.devices.for_the_first(tensor)
            for key, tensor in {id(tensor): tensor for tensor in state.values()}.items()
        }
        return {name: whole[id(tensor)] for name, tensor in state.items()}

    def _own_passes(self, examples: Sequence[Example]) -> list[list[Example]]:
        """This process's passes. All processes make as many, if need be on an example that counts for nothing."""
        shares = [self._passes(examples[number :: self.devices.count]) for number in range(self.devices.count)]
        own = shares[self.devices.number]
        return own + [[examples[0]._replace(weight=0)]] * (max(map(len, shares)) - len(own))

    def _passes(self, examples: Sequence[Example]) -> list[list[Example]]:
        lengths = [example.length for example in examples]
        padding = _PADDING_ON_CPU if self.device.type == "cpu" else None
        groups = batches(lengths, self.training.tokens_per_pass, self.training.batch_size, padding)
        return [[examples[number] for number in group] for group in groups]


def _stored_name(parameter: str) -> str:
    """What a vector calls a trained parameter, without PEFT's wrappers."""
    name = re.sub(r"\.lora_(?:embedding_)?([AB])\.default(\.weight)?$", r".weight/\1", parameter)
    return name.replace(".modules_to_save.default", "")
