"""Score plans on data. Each result is kept, by plan, data and settings, so nothing is measured twice."""

from collections.abc import Iterator, Sequence
from functools import cached_property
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

    def counts(self, trials: Sequence[Trial]) -> list[Array]:
        """For each trial, the counts of each row, from which its kind of task computes the score."""
        paths = [self.cache / f"{trial.key}.safetensors" for trial in trials]
        missing = {path: trial for path, trial in zip(paths, trials, strict=True) if not path.exists()}
        for trial, counts in self.measure_all(sorted(missing.values(), key=lambda trial: trial.model_key)):
            with new_file(self.cache / f"{trial.key}.safetensors") as temporary:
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

        runner = self.runner(trial.plan)
        with torch.no_grad(), quietly(), autocast(trial.precision):
            counts = kind(trial.spec.kind).measure(runner, trial.spec, trial.sample.rows)
        return np.ascontiguousarray(counts)

    def runner(self, plan: Plan) -> "Runner":
        """The loaded model, switched to a plan."""
        return self._live.become(plan, self.objects)[0]

    @cached_property
    def _live(self) -> "LiveModel":
        from pipelines.scoring.model import LiveModel

        return LiveModel()
