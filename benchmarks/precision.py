"""How far bf16 products, a GPU's default, move the scores of the demo and of `make experiments`.

Both projects are trained once, under `.tvec/bench/precision`.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.harness import HOME
from pipelines import experiments
from pipelines.cli.stages import stage
from pipelines.project.layout import Project
from pipelines.scoring.scorer import FloatTypes, Scorer, Trial
from pipelines.scoring.study import Study
from registry.tasks.bootstrap import Estimate, resampled, score
from registry.weights.ingest.draft import Drafts
from registry.weights.tensor import Array

_PROJECTS = {"demo": "params.yaml", "experiments": "examples/cve-t5.yaml"}


class _Noting(Scorer):
    """A scorer that keeps a list of its trials."""

    asked: dict[str, Trial]

    def counts(self, trials: Sequence[Trial]) -> list[Array]:
        self.asked |= {trial.key: trial for trial in trials}
        return super().counts(trials)


def precision(work: Path) -> Iterator[str]:
    """Every model and sample that a task's matrix and experiments score, in float32 and again with bf16 products."""
    for name, params in _PROJECTS.items():
        project = _trained(HOME / "precision" / name, Path(__file__).parents[1] / params)
        for entry in project.params.tasks:
            moves, widths = np.transpose(list(_moves(project, entry)))
            shares = moves / widths
            yield (
                f"{name}, {entry}: {np.count_nonzero(moves)} of {len(moves)} scores move, by up to {moves.max():.3f}; "
                f"that is at most {shares.max():.3f} of an interval, and over a tenth in {sum(shares > 0.1)}"
            )


def _trained(root: Path, params: Path) -> Project:
    root.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(params, root / "params.yaml")
    project = Project(root)
    with chdir(root):
        if not project.base.exists():
            stage("base")
        for entry in project.params.tasks:
            if not project.splits(entry).exists():
                stage("split", entry)
            stage("train", entry)
    return project


def _moves(project: Project, entry: str) -> Iterator[tuple[float, float]]:
    """For each score, how far it moves, and the width of its 95% interval."""
    scorer = _Noting(Drafts(), project.scores)
    scorer.asked = {}
    study = Study.of(project, entry, scorer, with_lm=True)
    assert study.task
    exact = study.task.evaluation.model_copy(update={"precision": "fp32"})
    study = replace(study, task=study.task.model_copy(update={"evaluation": exact}))
    matrix = study.matrix()
    for name in project.task(entry).experiments:
        experiments.run(name, lambda: study, lambda: matrix)
    trials = list(scorer.asked.values())
    narrow = scorer.counts([trial._replace(types=FloatTypes("fp32", "bf16")) for trial in trials])
    for trial, wide_counts, narrow_counts in zip(trials, scorer.counts(trials), narrow, strict=True):
        wanted = Estimate.of(resampled(study.kind, wide_counts, trial.sample.id), len(wide_counts))
        yield abs(float(score(study.kind, narrow_counts.sum(0))) - wanted.value), wanted.high - wanted.low
