"""The answer to a query: a plan, and everything that can be made from it."""

import gc
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import Any, overload

import numpy as np

from registry.data.history import History
from registry.data.settings import Data
from registry.data.sources import Source
from registry.data.tables.memory import Table
from registry.errors import InputError, RegistryError, WeightsError, say, some, warn
from registry.export.card import model_card
from registry.export.onnx_model import check_installed, write_onnx
from registry.store.files import StrPath, new_folder
from registry.tasks import kind, task_of
from registry.tasks.base import Row
from registry.tasks.judging import Answers, fair_rows, least_confidence, rows_to_score
from registry.tasks.labelled import Labelled
from registry.tasks.model import TaskModel, Texts, conversations_in, texts_in
from registry.tasks.readability import UNREADABLE, Vocabulary
from registry.tasks.score import Score, score_of
from registry.values.manifest import DType, TaskSpec
from registry.values.period import Period
from registry.values.plan import Plan
from registry.values.version import Version
from registry.weights.merge import export
from registry.weights.merge.cautions import NOTABLE_LOSS, check_files, check_rounding, rounding_loss
from registry.weights.merge.export_adapter import write_adapter
from registry.weights.merge.layout import Merge, Part
from registry.weights.reader import Objects
from registry.weights.tensor import Array

EXPORT_MARKER = ".tvec-export"
_LESS_MEMORY = "Ask for the dtype bfloat16, or for another device."


class Resolved:
    """The model for a query: its plan, and all that can be made from it. Nothing is read until it is needed."""

    def __init__(
        self,
        plan: Plan,
        objects: Objects,
        history: Callable[[], History] = History,
        device: object = None,
        dtype: object = None,
    ) -> None:
        self.plan = plan
        self._device = device
        self._dtype = float_type(dtype)
        self._objects = objects
        self._history = history

    def __repr__(self) -> str:
        return f"<Resolved {self.plan.task}, {self.plan.period}: {self.plan.method}, {self.plan.formula}>"

    def to(self, device: object = None, dtype: object = None) -> "Resolved":
        """The same model on a device, such as "cpu" or "cuda:1", or with its weights in another type, such as
        "float32".
        """
        return Resolved(self.plan, self._objects, self._history, device or self._device, dtype or self._dtype)

    @cached_property
    def model(self) -> Any:
        """A transformers model in evaluation mode: on the GPU if there is one, unless a device was named."""
        return self._load()

    @cached_property
    def tokenizer(self) -> Any:
        """The model's transformers tokenizer."""
        from registry.tasks.loading import tokenizer_of

        return tokenizer_of(self._merge.lead.model)

    @property
    def task(self) -> TaskSpec | None:
        """The kind, prompt and labels that `predict` uses."""
        return self._merge.task

    @overload
    def predict(self, texts: Texts, *, min_accuracy: None = None) -> list[Any]: ...

    @overload
    def predict(self, texts: Texts, *, min_accuracy: float) -> Answers: ...

    def predict(self, texts: Texts, *, min_accuracy: float | None = None) -> list[Any] | Answers:
        """A label, summary or continuation for each text, as the task was trained. Multi-label gives lists.

        With `min_accuracy`, such as 0.95, a classifier gives None where it is not sure enough for that share of its
        answers to be right. The result's `answered` is the share of texts that got one.
        """
        if min_accuracy is None:
            return self._loaded().predict(self._texts(texts), repeat(Period.parse(self.plan.period).start))
        least = least_confidence(self._history(), self.plan, task_in(self._merge), min_accuracy)
        model = self._loaded()
        answers = Answers.of(model.spec, model.logits(self._texts(texts)), least)
        say(f"Answered {answers.answered:.0%} of {len(answers)} texts.")
        return answers

    def predict_proba(self, texts: Texts) -> list[dict[str, float]]:
        """A classifier's `{label: probability}` for each text."""
        return self._loaded().predict_proba(self._texts(texts))

    def score(
        self,
        rows: Table,
        *,
        against: "Resolved | None" = None,
        columns: Mapping[str, str | Sequence[str]] | None = None,
        labels: Mapping[str, str] | None = None,
        encoding: str = "utf-8-sig",
        rouge: bool = False,
    ) -> Score:
        """Score the model on files, a DataFrame, a dataset or a list of dicts; with `against`, beside another model.

        `columns` names the column of `text`, `label` or `summary`. A row whose label the model does not know counts as
        a wrong answer. But if `labels` maps the data's labels to the model's, or training listed them, other rows are
        dropped with a warning. So are rows with a retired label, and rows that either model was trained on. With
        `rouge`, a chat model also writes each answer, for its ROUGE-L.
        """
        compared = [self, *filter(None, [against])]
        specs = [task_in(found._merge) for found in compared]
        own = kind(specs[0].kind)
        if len({spec.kind for spec in specs}) > 1:
            raise InputError("The two models are for different kinds of task, so their scores cannot be compared.")
        if rouge and not own.converses:
            raise InputError(f"ROUGE-L is added to the score of a chat model, and this task's kind is {own.name}.")
        versions = [version for found in compared for version in found.versions]
        reading = {"columns": dict(columns or {})} | ({} if encoding == Data().encoding else {"encoding": encoding})
        source = Source.inheriting(rows, reading, versions[0].origin.settings.get("data", {}) if versions else {})
        source = source._replace(or_plain={"text", "label", "summary"} - {*(columns or ())})  # As splits have them.
        known = [label for spec in specs for label in spec.labels]
        sample = rows_to_score(own, source, self.plan.labels, known, versions, labels or {})
        sample = fair_rows(sample, [(found._history(), found.versions) for found in compared])
        nothing = tuple(term.model_copy(update={"weight": 0.0}) for term in self.plan.terms)
        base = (
            None if isinstance(own, Labelled) else self._counts(sample, self.plan.model_copy(update={"terms": nothing}))
        )
        rival = against._counts(sample, against.plan) if against else None
        model = self._loaded()
        result = score_of(
            own, model.measure(sample)["counts"], sample, model.spec.labels, lambda: np.asarray(base), rival
        )
        return result.with_rouge(sample, model.predict([row["text"] for row in sample])) if rouge else result

    def _counts(self, rows: Sequence[Row], plan: Plan) -> Array:
        """A plan's counts, from a model that is let go of at once: two large ones would not fit side by side."""
        if plan is self.plan and "model" in vars(self):
            return self._loaded().measure(rows)["counts"]
        counts = Resolved(plan, self._objects, History, self._device, self._dtype)._loaded().measure(rows)["counts"]
        gc.collect()
        return counts

    def save(self, folder: StrPath, *, shard_bytes: int = export.SHARD_BYTES, dtype: object = None) -> Path:
        """Write an ordinary Hugging Face folder, with a model card. It is float32 if 16 bits would blur the delta."""
        with self._exporting(folder) as temporary:
            export.write_model(_checked((self.to(dtype=dtype) if dtype else self)._unrounded), temporary, shard_bytes)
        return Path(folder)

    def save_adapter(self, folder: StrPath, *, max_rank: int | None = None) -> Path:
        """Write the sum as one PEFT adapter. It is exact unless `max_rank` truncates it."""
        with self._exporting(folder) as temporary:
            check_files(self._merge)
            rank, error = write_adapter(self._merge, temporary, max_rank)
        say(f"The adapter has rank {rank}.")
        if error:
            warn(f"Truncation to rank {rank} leaves a relative error of {error:.3g} in the update (Frobenius norm).")
        return Path(folder)

    def save_onnx(self, folder: StrPath, *, int8: bool = False) -> Path:
        """Write an encoder for onnxruntime, with a card that shows how to run it. It is checked against torch first."""
        check_installed()
        with self._exporting(folder) as temporary:
            write_onnx(self.to("cpu", "float32")._loaded(), temporary, int8)
        return Path(folder)

    def save_delta(self, file: StrPath) -> Path:
        """Write `θ − θ_base` for each tensor that changes, as one safetensors file."""
        export.write_delta(self._merge, Path(file).expanduser(), json.dumps(self.plan.to_dict()))
        return Path(file)

    def apply(self, model: Any) -> Any:
        """Turn a loaded model of this architecture into this model, in place, and return it."""
        from registry.weights.device import explaining_memory
        from registry.weights.merge.apply import switch

        with explaining_memory(_LESS_MEMORY):
            switch(model, self._merge if self._dtype else self._as_wide_as(model))
        return model

    def _loaded(self) -> TaskModel:
        if self._unmerged:
            return self._unmerged
        if "model" not in vars(self):
            self.model = self._load(meanwhile=lambda: self.tokenizer)
        return TaskModel.of(self.model, self.tokenizer, self.task)

    def _texts(self, given: Texts) -> list[str]:
        """A table may have the columns that the series was trained from."""
        read = conversations_in if self.task and kind(self.task.kind).converses else texts_in
        is_plain = isinstance(given, str) or (isinstance(given, list) and all(isinstance(text, str) for text in given))
        versions = [] if is_plain else self._known_versions()
        data = versions[0].origin.settings.get("data", {}) if versions else {}
        texts = read(given, data.get("columns", {}).get("text", "text"))
        vocabulary = Vocabulary.of(self._loaded().runner.tokenizer)
        if unreadable := [number for number, text in enumerate(texts) if vocabulary.cannot_read(text)]:
            warn(f"{UNREADABLE} Texts: {some(unreadable)}.")
        return texts

    def _load(self, meanwhile: Callable[[], object] = lambda: None) -> Any:
        from registry.weights.device import device_named, explaining_memory
        from registry.weights.merge.load import load

        with explaining_memory(_LESS_MEMORY):
            return load(_checked(self._for_the_device), device_named(self._device), meanwhile)

    @cached_property
    def _merge(self) -> Merge:
        return merge_of(self.plan, self._objects, self._dtype)

    @cached_property
    def _unrounded(self) -> Merge:
        """The sum in float32 if its own type would lose much of the delta, and no type was asked for."""
        return self._wide if not self._dtype and rounding_loss(self._merge) > NOTABLE_LOSS else self._merge

    @cached_property
    def _for_the_device(self) -> Merge:
        """The merge behind a loaded model. It keeps its own type where the device has no room for float32."""
        from registry.weights.device import device_named, fits_in_float32

        count = sum(tensor.count for tensor in self._merge.tensors.values())
        return self._unrounded if fits_in_float32(count, device_named(self._device)) else self._merge

    @cached_property
    def _unmerged(self) -> TaskModel | None:
        """A model whose LoRA terms stay apart, if merging would blur them and `.model` is not in memory."""
        merge = self._for_the_device
        has_updates = any(tensor.updates for tensor in merge.tensors.values())
        if "model" in vars(self) or not has_updates or rounding_loss(merge) <= NOTABLE_LOSS:
            return None
        from registry.tasks.live import LiveModel
        from registry.weights.device import device_named, explaining_memory

        with explaining_memory(_LESS_MEMORY):
            return LiveModel(device_named(self._device)).switch_to([merge])

    def _as_wide_as(self, model: Any) -> Merge:
        """A float32 model gets the sum as it is, even if the vectors' own type is narrower."""
        narrower = self._merge.dtype != "F32" and str(getattr(model, "dtype", "")) == "torch.float32"
        return self._wide if narrower else self._merge

    @cached_property
    def _wide(self) -> Merge:
        return merge_of(self.plan, self._objects, "F32")

    @cached_property
    def versions(self) -> list[Version]:
        """The versions behind the plan's terms, the largest term first."""
        return self._history().versions(self.plan)

    @contextmanager
    def _exporting(self, folder: StrPath) -> Iterator[Path]:
        with new_folder(Path(folder).expanduser(), EXPORT_MARKER) as temporary:
            yield temporary
            (temporary / "plan.json").write_text(json.dumps(self.plan.to_dict(), indent=2) + "\n")
            if self.task and not (temporary / "task.json").exists():
                (temporary / "task.json").write_text(self.task.model_dump_json(indent=2) + "\n")
            (temporary / "README.md").write_text(model_card(temporary, self.plan, self.task, self._known_versions()))

    def _known_versions(self) -> list[Version]:
        """A plan builds from the store alone, so its card does without the catalog if it must."""
        with suppress(RegistryError):
            return self.versions
        return []


def float_type(dtype: object) -> DType | None:
    """The type that a name such as "bfloat16", or a type of torch, stands for."""
    names: dict[str, DType] = {"float32": "F32", "fp32": "F32", "bfloat16": "BF16", "float16": "F16", "fp16": "F16"}
    names |= {stored.lower(): stored for stored in names.values()}
    if dtype is not None and str(dtype).lower().removeprefix("torch.") not in names:
        raise InputError(f"There is no dtype {dtype!r:.40} for a model. Choose float32, bfloat16 or float16.")
    return None if dtype is None else names[str(dtype).lower().removeprefix("torch.")]


def merge_of(plan: Plan, objects: Objects, dtype: DType | None = None, fetch: bool = True) -> Merge:
    """A plan, laid out tensor by tensor. Without `fetch`, only manifests are read."""
    if fetch:
        objects.prefetch({plan.base, *(term.vector for term in plan.terms)})
    parts = []
    for term in plan.terms:
        model = objects.open(term.vector)
        label = f"{term.task}@{term.period}"
        if model.manifest.base != plan.base:
            raise WeightsError(
                f"The vector {label} is not of the plan's base, {plan.base[:12]}. Resolve the query again."
            )
        only = None if term.only is None else frozenset(term.only)
        parts.append(Part(model, term.weight, term.task == plan.task, only, label))
    return Merge(parts, dtype, plan.labels)


def _checked(merge: Merge) -> Merge:
    check_files(merge)
    check_rounding(merge)
    return merge


def task_in(merge: Merge) -> TaskSpec:
    """The task of a sum, without loading it."""
    return task_of(export.config_of(merge), merge.task)
