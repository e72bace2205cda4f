"""Score plans on data. Each result is kept, by plan, data and settings, so nothing is measured twice."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from safetensors.numpy import load_file, save_file
from tqdm import tqdm

from pipelines.data.samples import Sample
from pipelines.project.params import Precision
from pipelines.project.recipes import RECIPES
from registry.files import new_file
from registry.interface import Array, Drafts
from registry.tasks import kind
from registry.values.documents import digest
from registry.values.manifest import TaskSpec
from registry.values.plan import Plan

if TYPE_CHECKING:
    from pipelines.scoring.model import LiveModel
    from registry.tasks.runner import Runner


class Trial(NamedTuple):
    """One model to be measured on one sample."""

    plan: Plan
    spec: TaskSpec
    sample: Sample
    precision: Precision
    """Never `auto`, which means one thing on one machine and another on the next."""

    @property
    def model_key(self) -> str:
        """Equal for plans that give the same weights."""
        terms = [(t.vector, t.weight, t.only, t.task == self.plan.task) for t in self.plan.terms if t.weight]
        return digest([self.plan.base, sorted(map(digest, terms))])

    @property
    def key(self) -> str:
        """Equal for trials that give the same counts."""
        return digest([self.model_key, self.spec.model_dump(), self.sample.id, self.precision, RECIPES["score"]])


class Scorer:
    """Measures trials on one loaded model, and keeps the results in a folder."""

    def __init__(self, objects: Drafts, cache: Path) -> None:
        self.objects, self.cache = objects, cache
        self._live: tuple[Precision, LiveModel] | None = None

    def counts(self, trials: Sequence[Trial]) -> list[Array]:
        """For each trial, the counts of each row, from which its kind of task computes the score."""
        paths = list(map(self._path, trials))
        missing = {path: trial for path, trial in zip(paths, trials, strict=True) if not path.exists()}
        for trial, counts in self.measure_all(sorted(missing.values(), key=lambda trial: trial.model_key)):
            with new_file(self._path(trial)) as temporary:
                save_file({"counts": counts}, temporary)
        return [load_file(path)["counts"] for path in paths]

    def measure_all(self, trials: Sequence[Trial]) -> Iterator[tuple[Trial, Array]]:
        """Each trial with its counts, in any order, without the cache."""
        for trial in tqdm(trials, "Scoring", leave=False, disable=len(trials) < 2):
            yield trial, self.measure(trial)

    def measure(self, trial: Trial) -> Array:
        """One trial's counts, without the cache."""
        import torch

        from pipelines.training.precision import autocast
        from registry.interface import quietly

        runner = self.runner(trial.plan, trial.precision)
        with torch.no_grad(), quietly(), autocast(trial.precision):
            counts = kind(trial.spec.kind).measure(runner, trial.spec, trial.sample.rows)
        return np.ascontiguousarray(counts)

    def runner(self, plan: Plan, precision: Precision = "fp32") -> "Runner":
        """The loaded model, switched to a plan. For float32 so are its weights, whatever the base's type."""
        from pipelines.scoring.model import LiveModel

        if not self._live or self._live[0] != precision:
            self._live = (precision, LiveModel(dtype="float32" if precision == "fp32" else None))
        return self._live[1].become(plan, self.objects)[0]

    def _path(self, trial: Trial) -> Path:
        """The first release's float32 scores of a 16-bit base were of rounded weights, and are not used."""
        weights = self.objects.open(trial.plan.base).manifest.weights.values()
        narrow = trial.precision == "fp32" and any(weight.dtype in ("BF16", "F16") for weight in weights)
        return self.cache / f"{trial.key}{'-wide' * narrow}.safetensors"
