"""Score plans on data. Each result is kept, by plan, data and settings, so nothing is measured twice."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from cachetools import LRUCache
from safetensors.numpy import load_file, save_file
from tqdm import tqdm

from pipelines.data.samples import Sample
from pipelines.project.params import FloatName, Precision
from pipelines.project.recipes import RECIPES
from registry.resolved import merge_of
from registry.store.files import new_file, read_json, write_json
from registry.tasks.labelled import Labelled
from registry.tasks.model import TaskModel
from registry.values.documents import digest
from registry.values.manifest import TaskSpec
from registry.values.plan import Plan
from registry.weights.ingest.draft import Drafts
from registry.weights.merge.layout import Merge
from registry.weights.tensor import Array

if TYPE_CHECKING:
    from registry.tasks.encoded import Encoded
    from registry.tasks.live import LiveModel
    from registry.weights.merge.resident import Resident

_TOKENS_KEPT = 1 << 28


class FloatTypes(NamedTuple):
    """The types that a score is really computed in."""

    weights: FloatName = "fp32"
    products: FloatName = "fp32"


class Trial(NamedTuple):
    """One model to be measured on one sample."""

    plan: Plan
    spec: TaskSpec
    sample: Sample
    types: FloatTypes

    @property
    def key(self) -> str:
        """A hash that is equal for trials that give the same counts."""
        task = self.spec.model_dump(exclude={"labels"})  # The vectors have their own, whatever the series gains later.
        return digest([self.plan.model_id, task, self.sample.id, self.types, RECIPES["score"]])


class Scorer:
    """Measures trials on one loaded base, and keeps the results in a folder."""

    def __init__(self, objects: Drafts, cache: Path) -> None:
        self.objects = objects
        self.cache = cache
        self._types: dict[object, FloatTypes] = {}
        self._merge: tuple[object, Merge] | None = None
        self._encoded = LRUCache[str, "Encoded"](_TOKENS_KEPT, lambda encoded: min(encoded.tokens, _TOKENS_KEPT))
        self._used: set[Path] = set()

    def types(self, base: str, precision: Precision | None) -> FloatTypes:
        """What a precision comes to for a base, on this machine."""
        from pipelines.project.precision import for_scoring

        if (key := (base, precision)) not in self._types:
            self._types[key] = FloatTypes(*for_scoring(precision, self.objects.open(base).manifest, self._resident))
            write_json(self._types_file(base, precision), self._types[key]._asdict())
        return self._types[key]

    def trials(self, wanted: Sequence[tuple[Plan, TaskSpec, Sample]], precision: Precision | None) -> list[Trial]:
        """The trials for some models and samples.

        Only torch can say what a precision comes to. It is not imported if all were measured in the types of last time.
        """
        if wanted and "torch" not in sys.modules and (path := self._types_file(wanted[0][0].base, precision)).exists():
            types = FloatTypes(**read_json(path))
            earlier = [Trial(*own, types) for own in wanted]
            if all(self._path(trial).exists() for trial in earlier):
                return earlier
        return [Trial(*own, self.types(own[0].base, precision)) for own in wanted]

    def _types_file(self, base: str, precision: Precision | None) -> Path:
        return self.cache / f"{digest([base, precision])}.json"

    def counts(self, trials: Sequence[Trial]) -> list[Array]:
        """For each trial, the counts of each row, from which its kind of task computes the score."""
        paths = list(map(self._path, trials))
        missing = {path: trial for path, trial in zip(paths, trials, strict=True) if not path.exists()}
        for trial, measured in self.measure_all(sorted(missing.values(), key=lambda trial: trial.plan.model_id)):
            self._keep(trial, measured)
        return [load_file(path)["counts"] for path in paths]

    def logits(self, trial: Trial) -> Array:
        """A classifier's logits for each row. If the rows have labels, their counts come from the same pass."""
        if not (self._path(trial).exists() and "logits" in load_file(self._path(trial))):
            rows = trial.sample.rows
            with self.model(trial.plan, trial.types, trial.spec) as model:
                logits = model.logits([], self._tokens(model, trial.sample))
            assert isinstance(model.kind, Labelled)
            self._keep(
                trial,
                model.kind.measured(model.spec.labels, rows, logits) if "label" in rows[0] else {"logits": logits},
            )
        return load_file(self._path(trial))["logits"]

    def measure_all(self, trials: Sequence[Trial]) -> Iterator[tuple[Trial, dict[str, Array]]]:
        """Each trial with its measurements, in any order, without the cache."""
        for trial in tqdm(trials, "Scoring", leave=False, disable=len(trials) < 2 or None):
            yield trial, self.measure(trial)

    def measure(self, trial: Trial) -> dict[str, Array]:
        """One trial's measurements, without the cache."""
        with self.model(trial.plan, trial.types, trial.spec) as model:
            measured = model.measure(trial.sample.rows, self._tokens(model, trial.sample))
        return {name: np.ascontiguousarray(found) for name, found in measured.items()}

    @contextmanager
    def model(self, plan: Plan, types: FloatTypes, spec: TaskSpec | None = None) -> Iterator[TaskModel]:
        """A context with the loaded model, switched to a plan, in which products have their type."""
        from pipelines.project.precision import STORED_TYPES, autocast
        from registry.weights.device import explaining_memory

        key = (plan.terms, plan.task, plan.labels, types.weights)
        if not (self._merge and self._merge[0] == key):
            self._merge = (key, merge_of(plan, self.objects, STORED_TYPES[types.weights]))
        with explaining_memory("Set `evaluation.precision` to `bf16`, or use a larger device."):
            model = self._live.switch_to([self._merge[1]], spec)
        with autocast(types.products, self._resident.device):
            yield model

    def unloaded(self) -> "Resident":
        """Let go of the model, so that a finetune has the device to itself, and give it the base that is there."""
        self._live.unload()
        self._merge = None
        return self._resident

    @cached_property
    def _resident(self) -> "Resident":
        from registry.weights.merge.resident import Resident

        return Resident()

    @cached_property
    def _live(self) -> "LiveModel":
        from registry.tasks.live import LiveModel

        return LiveModel(self._resident.device, self._resident)

    def _tokens(self, model: TaskModel, sample: Sample) -> "Encoded":
        reading = [self._live.tokenizer_id, type(model.runner.model).__name__, model.most_tokens]
        key = digest([sample.id, *reading, model.spec.model_dump(exclude={"labels"})])
        if key not in self._encoded:
            self._encoded[key] = model.kind.encoded(model, sample.rows)
        return self._encoded[key]

    def _keep(self, trial: Trial, measured: dict[str, Array]) -> None:
        with new_file(self._path(trial)) as temporary:
            save_file(measured, temporary)

    def file(self, key: str) -> Path:
        """Where a result is kept."""
        path = self.cache / f"{key}.safetensors"
        self._used.add(path)
        return path

    def prune(self) -> None:
        """Delete the results that this scorer was not asked for."""
        for path in set(self.cache.glob("*.safetensors")) - self._used:
            path.unlink(missing_ok=True)

    def _path(self, trial: Trial) -> Path:
        return self.file(trial.key)
