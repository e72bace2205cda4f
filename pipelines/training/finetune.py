"""Run a job from its start, or from where it was interrupted."""

import json
import math
import platform
import shutil
import time
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from pipelines.data.samples import Splits
from pipelines.project.precision import for_training
from pipelines.training.jobs import RECORD, STATE, Job, Run
from pipelines.training.learner import Learner
from pipelines.training.models import ResidentBase
from pipelines.training.rehearsal import rehearse
from pipelines.training.saving import load_state, run_in, save_result, save_state
from pipelines.training.schedule import schedule
from registry import tasks
from registry.errors import WeightsError, say
from registry.store.files import write_file
from registry.tasks.attention import without_cudnn_attention
from registry.tasks.labelled import Labelled
from registry.values.labels import same_label
from registry.weights.device import best_device, explaining_memory, name_of
from registry.weights.tensor import Tensor

_LIBRARIES = ("time-vectors", "torch", "transformers", "peft")

DIVERGED = 1.25
"""A run has diverged if its loss on its own first examples ends this many times as high as both the base's
and that of its start.
"""
_STEPS_BETWEEN_READS = 16
"""The steps between two reads of the loss on a GPU, where each read makes the host wait."""
_SLACK = 0.3
"""A few rows move a small loss by this much, and a poor model is for the gate to stop."""
_WARM_UP = 0.05
_ROWS_FOR_A_HEAD = 2000
_ROWS_FOR_NEW_LABELS = 400


class _Diverged(Exception):
    """What shows that a run has diverged."""


@without_cudnn_attention()
@explaining_memory("Lower `input_tokens` or `target_tokens`; with several processes, `training.tokens_per_pass`.")
def finetune(
    job: Job,
    base: ResidentBase,
    splits: Path,
    work: Path,
    git_commit: str | None,
    watch: Callable[[Run], None] = lambda _: None,
    parent: Mapping[str, Tensor] | None = None,
) -> None:
    """Train, and leave the checkpoints and the record in `work/result`.

    `watch` is shown the record after every step. `parent` holds the tensors of the vector that the job names as its
    start.
    """
    rows = Splits(splits, relabel=partial(tasks.kind(job.spec.kind).relabelled, name=partial(_class_of, job)))
    interrupted = run_in(work / STATE)
    precision = (interrupted and interrupted.precision) or for_training(job.training.precision, best_device())
    rehearse(job, base, precision, rows.sample(next(iter(job.data)), "train").rows[:2])
    while True:
        try:
            _train(job, Learner(base, job.training, job.spec, precision), rows, work, git_commit, watch, parent)
            return
        except _Diverged as finding:
            shutil.rmtree(work, ignore_errors=True)
            if (precision, job.training.precision) != ("fp16", "auto"):
                remedy = "Lower `training.learning_rate`."
                raise WeightsError(f"The finetune for {job.name} diverged: {finding}. {remedy}") from None
            say(f"In float16 {finding}, so {job.name} starts again in float32.")
        precision = "fp32"


def _train(
    job: Job,
    learner: Learner,
    rows: Splits,
    work: Path,
    git_commit: str | None,
    watch: Callable[[Run], None],
    parent: Mapping[str, Tensor] | None,
) -> None:
    state = work / STATE
    result = work / "result"
    steps = schedule(job, learner, rows)
    learner.passes.expect(sum(example.length for step in steps for example in step.examples))
    probe = [example for step in steps[:: len(steps) // 4 + 1] for example in step.examples[:8]]
    untrained = learner.loss(probe)
    _start(job, learner, rows, parent)
    if parent or learner.head_start:
        untrained = max(untrained, learner.loss(probe))
    run = Run(
        id=uuid.uuid4().hex,
        key=job.key,
        name=job.name,
        parameters=job.parameters,
        data_hash=job.data_hash,
        git_commit=git_commit,
        started=int(time.time() * 1000),
        device=learner.device.type,
        hardware=name_of(learner.device),
        libraries={"Python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}},
        precision=learner.precision,
        examples=sum(len(step.examples) for step in steps),
        checkpoints={s.completes: s.completes if job.name == "online" else "." for s in steps if s.completes},
        parent=job.parent,
        lineage=job.lineage,
    )
    if interrupted := run_in(state):
        load_state(learner, state)
        run = interrupted
    last_saved = last_step = time.monotonic()
    unread: list[torch.Tensor] = []
    with tqdm(
        desc=f"Training {job.name}",
        total=len(steps),
        initial=len(run.losses),
        mininterval=1,
        disable=bool(learner.devices.number) or None,
    ) as bar:
        if bar.disable and not learner.devices.number:
            say(f"Training {job.name}: {len(steps) - len(run.losses)} steps.")
        for number, step in list(enumerate(steps))[len(run.losses) :]:
            decay = 1 - number / len(steps) if job.training.schedule == "linear" else 1
            warm_up = min((number + 1) / (_WARM_UP * len(steps)), 1)
            unread.append(learner.step(step.examples, job.training.learning_rate * job.lr_scale * decay * warm_up))
            if learner.devices.is_remote and len(unread) < _STEPS_BETWEEN_READS and not step.completes:
                continue
            losses = learner.devices.totals(unread)
            unread = []
            if bad := [place for place, loss in enumerate(losses) if not math.isfinite(loss)]:
                raise _Diverged(f"its loss is {losses[bad[0]]} at step {len(run.losses) + bad[0] + 1}")
            if step.completes:
                if not (trained := learner.loss(probe)) <= DIVERGED * untrained + _SLACK:
                    raise _Diverged(f"its loss rose from {untrained:.3g} to {trained:.3g}")
                if job.head:
                    learner.refit_head(job.head)
                save_result(learner, result / run.checkpoints[step.completes], job.base["model"], job.base["revision"])
            now = time.monotonic()
            run = run.model_copy(update={"losses": (*run.losses, *losses), "seconds": run.seconds + now - last_step})
            last_step = now
            if learner.devices.as_the_first_says(now - last_saved >= job.training.checkpoint_seconds):
                save_state(learner, state, run)
                last_saved = time.monotonic()
            watch(run)
            bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
            bar.update(len(losses))
    learner.passes.close()
    with learner.devices.first_writes() as writes:
        if writes:
            write_file(result / RECORD, json.dumps(run.model_dump(mode="json")).encode())


def _class_of(job: Job, label: str) -> str | None:
    """The label that a row is trained on, unless the job's head has no such class."""
    name = job.changes.name(label)
    return name if same_label(name) in map(same_label, job.spec.labels) else None


def _start(job: Job, learner: Learner, splits: Splits, parent: Mapping[str, Tensor] | None) -> None:
    """Put the model where the job starts."""
    if parent:
        learner.start_from(parent)
    rows = [row for period in job.data for row in splits.rows(period, "train")]
    kind = learner.model.kind
    if isinstance(kind, Labelled) and learner.output:
        truth = kind.truth(job.spec.labels, rows)
        if (new := learner.new_labels.numpy()).any():
            most = _ROWS_FOR_NEW_LABELS if parent else _ROWS_FOR_A_HEAD
            among_its_first = (truth & (truth.cumsum(0) <= 20)) @ new
            learner.fit_new_labels([row for number, row in enumerate(rows) if number < most or among_its_first[number]])
        if job.from_own_vector:
            # Late or corrected rows are no fair sample of their period's labels, so their shares must teach nothing.
            usual = np.array([job.lineage["label_rows"].get(label, 0) + 1 for label in job.spec.labels])
            usual = usual / usual.sum()
            learner.offset_logits(np.log((truth.sum(0) + 10 * usual) / (truth.sum() + 10) / usual).tolist())
    if learner.restored and not parent:
        learner.fit_word_frequencies(kind.examples(learner.model, rows))
