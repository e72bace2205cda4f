"""Score plans on data. Each result is kept, by plan, data and settings, so nothing is measured twice."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file, save_file
from tqdm import tqdm

from pipelines.data.samples import Sample
from pipelines.project.params import Precision
from pipelines.project.recipes import RECIPES
from pipelines.scoring.model import LiveModel
from registry.files import new_file
from registry.tasks.labelled import Labelled
from registry.tasks.model import TaskModel
from registry.values.documents import digest
from registry.values.manifest import TaskSpec
from registry.values.plan import Plan
from registry.weights.ingest.draft import Drafts
from registry.weights.tensor import Array


class Trial(NamedTuple):
    """One model to be measured on one sample."""

    plan: Plan
    spec: TaskSpec
    sample: Sample
    precision: Precision
    """Never `auto`, which means one thing on one machine and another on the next."""

    @property
    def key(self) -> str:
        """A hash that is equal for trials that give the same counts."""
        task = self.spec.model_dump(exclude={"labels"})  # The vectors have their own, whatever the series gains later.
        return digest([self.plan.model_id, task, self.sample.id, self.precision, RECIPES["score"]])


class Scorer:
    """Measures trials on one loaded model, and keeps the results in a folder."""

    def __init__(self, objects: Drafts, cache: Path) -> None:
        self.objects = objects
        self.cache = cache
        self._live: tuple[str | None, LiveModel] | None = None
        self._used: set[Path] = set()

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
            model = self.model(trial.plan, trial.precision, trial.spec)
            rows = trial.sample.rows
            assert isinstance(model.kind, Labelled)
            with _autocast(trial.precision):
                logits = model.logits([row["text"] for row in rows])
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
        model = self.model(trial.plan, trial.precision, trial.spec)
        with _autocast(trial.precision):
            return {name: np.ascontiguousarray(found) for name, found in model.measure(trial.sample.rows).items()}

    def model(self, plan: Plan, precision: Precision = "fp32", spec: TaskSpec | None = None) -> TaskModel:
        """The loaded model, switched to a plan. For float32 so are its weights, if the device has room for that."""
        from registry.tasks.loading import best_device, fits_in_float32

        weights = self.objects.open(plan.base).manifest.weights.values()
        half = any(weight.dtype == "F16" for weight in weights)
        dtype = "float32" if precision == "fp32" or half else None  # Autocast does not take float16 to bf16.
        if not fits_in_float32(sum(math.prod(weight.shape) for weight in weights), best_device()):
            dtype = "bfloat16"
        if not self._live or self._live[0] != dtype:
            self._live = (dtype, LiveModel(dtype=dtype))
        return self._live[1].switch_to(plan, self.objects, spec)

    def unload(self) -> None:
        """Let go of the loaded model, so that a finetune has the device to itself."""
        self._live = None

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


def _autocast(precision: Precision) -> AbstractContextManager[object]:
    from pipelines.training.precision import autocast  # Scores that are cached need no torch.

    return autocast(precision)
