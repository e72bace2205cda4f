"""A model, its optimiser, and one step of training."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from pipelines.project.bases import is_encoder
from pipelines.project.params import Training
from pipelines.training.models import cast_frozen_layers, load_classifier, load_generator, with_lora
from pipelines.training.precision import autocast, uses_bf16
from registry.errors import InputError
from registry.files import read_json
from registry.interface import HEAD_START, MODEL_CONFIG, StoredModel, quietly
from registry.tasks.loading import best_device, load_tokenizer
from registry.tasks.runner import Example, Runner, batches
from registry.values.manifest import TaskSpec

_PADDING_ON_CPU = 128
"""More tokens of padding than this cost a CPU more than another pass does."""


class Learner:
    """A base model in training, with its optimiser."""

    def __init__(self, base: Path, training: Training, spec: TaskSpec | None = None) -> None:
        self.training, self.device, tokenizer = training, best_device(), load_tokenizer(base)
        head: list[str] = []
        # Seeded on the CPU, so that every run of a series starts from the same head and the same LoRA factors.
        torch.manual_seed(training.seed)
        if spec and is_encoder(read_json(base / "config.json")):
            model, head = load_classifier(base, self.device, spec.labels)
            tokenizer.model_max_length = min(
                spec.input_tokens, Runner(model, tokenizer).head_tokens or spec.input_tokens
            )
        else:
            model = load_generator(base, self.device)
        self.head_start = {
            f"{name}.{leaf}": p.detach().clone()
            for name in head
            for leaf, p in model.get_submodule(name).named_parameters()
        }
        torch.manual_seed(training.seed)
        self.saved = with_lora(model, training, head) if training.method == "lora" else model
        if uses_bf16(training.precision):
            cast_frozen_layers(model)
        self.runner = Runner(model.to(self.device), tokenizer)
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        output = {name for name in self.parameters if head and _stored_name(name).rpartition(".")[0] == head[-1]}
        boost = (training.head_learning_rate or training.learning_rate) / training.learning_rate
        groups = [
            {"params": [p for name, p in self.parameters.items() if name not in output], "boost": 1},
            {"params": [p for name, p in self.parameters.items() if name in output], "boost": boost},
        ]
        self.optimizer = torch.optim.AdamW(groups, weight_decay=0, fused=True)

    @torch.no_grad()
    def start_from(self, parent: StoredModel) -> None:
        """Take over a vector's values: for LoRA its very factors, so that the rank does not grow along a chain."""
        manifest, names = parent.manifest, {_stored_name(name): p for name, p in self.parameters.items()}
        trained = {manifest.ties.get(name, name): p for name, p in names.items()}
        shapes = {name: t.shape for name, t in manifest.stored.items() if not name.endswith("/start")}
        if any(name not in trained or trained[name].shape != shape for name, shape in shapes.items()):
            raise InputError(
                "The vector to start from was trained with another method, rank or set of labels. "
                "Train all the periods together, or set `training.start` to `base`."
            )
        for name in shapes:
            trained[name].copy_(torch.from_numpy(parent.tensor(name).whole().astype("float32")))

    def step(self, examples: Sequence[Example], learning_rate: float) -> float:
        """One update on the mean loss of the target tokens.

        Accumulation exists to save memory, so small batches are joined for as long as they fit in one pass.
        """
        self.runner.model.train(self.training.dropout)
        tokens, total = sum(e.weight * len(e.target) for e in examples), torch.zeros((), device=self.device)
        for batch in self._passes(examples):
            weights = torch.tensor([example.weight for example in batch], device=self.device)
            with autocast(self.training.precision):
                loss = -(weights * self.runner.log_likelihoods(batch)).sum() / tokens
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(self.parameters.values(), 1.0)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["boost"]
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(total)

    @torch.no_grad()
    def loss(self, examples: Sequence[Example]) -> float:
        """The mean loss of these examples' target tokens."""
        self.runner.model.eval()
        with autocast(self.training.precision):
            total = sum(float(self.runner.log_likelihoods(batch).sum()) for batch in self._passes(examples))
        return -total / sum(len(example.target) for example in examples)

    def save(self, folder: Path, base_name: str | None, revision: str | None) -> None:
        """Write an ordinary checkpoint or adapter. A new head comes with its labels, its start and its tokenizer."""
        with quietly():
            if self.training.method == "full":
                self.saved.save_pretrained(folder)
            else:
                config = self.saved.peft_config["default"]
                config.base_model_name_or_path, config.revision = base_name, revision
                self.saved.save_pretrained(folder, save_embedding_layers=False)
                (folder / "README.md").unlink(missing_ok=True)
            if self.head_start:
                save_file(self.head_start, folder / HEAD_START)
                self.runner.tokenizer.save_pretrained(folder)
                if self.training.method == "lora":
                    self.runner.model.config.to_json_file(folder / MODEL_CONFIG)

    def save_state(self, path: Path, notes: dict[str, str]) -> None:
        """Write all that resuming needs."""
        tensors = {"random/cpu": torch.get_rng_state()}
        if self.device.type == "cuda":
            tensors["random/cuda"] = torch.cuda.get_rng_state()
        for name, parameter in self.parameters.items():
            state = {"value": parameter.detach(), **self.optimizer.state[parameter]}
            tensors |= {f"{field}/{name}": value.contiguous() for field, value in state.items()}
        save_file(tensors, path, notes)

    @torch.no_grad()
    def load_state(self, path: Path) -> None:
        """Take up what `save_state` wrote."""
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


def _stored_name(parameter: str) -> str:
    """What a vector calls a trained parameter, without PEFT's wrappers."""
    name = re.sub(r"\.lora_(?:embedding_)?([AB])\.default(\.weight)?$", r".weight/\1", parameter)
    return name.replace(".modules_to_save.default", "")
