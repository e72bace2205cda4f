"""Run a job from its start, or from where it was interrupted."""

import json
import math
import random
import shutil
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain, groupby, takewhile, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from tqdm import tqdm

from pipelines.data.periods import period_of
from pipelines.data.samples import Splits
from pipelines.training.devices import own_accelerator_state
from pipelines.training.jobs import RECORD, STATE, Job, Run
from pipelines.training.learner import Learner
from pipelines.training.rehearsal import rehearse
from registry.errors import InputError, WeightsError, say, warn
from registry.files import write_file
from registry.tasks.base import Kind, Row
from registry.tasks.examples import Example
from registry.tasks.labelled import Labelled
from registry.tasks.loading import explaining_memory
from registry.values.labels import same_label
from registry.values.period import Period
from registry.weights.tensor import Tensor

DIVERGED = 1.25
"""A run has diverged if its loss on its own first examples ends this many times as high as both the base's
and that of its start.
"""
_STEPS_BETWEEN_READS = 16
"""The steps between two reads of the loss on a GPU, where each read makes the host wait."""
_SLACK = 0.3
"""A few rows move a small loss by this much, and a poor model is for the gate to stop."""
_WARM_UP = 0.05
_BATCHES_SORTED_TOGETHER = 16
_ROWS_FOR_A_HEAD = 2000
_ROWS_FOR_NEW_LABELS = 400


class Step(NamedTuple):
    """The examples of one update."""

    examples: list[Example]
    completes: str | None = None
    """The period whose checkpoint is saved after this step."""


@own_accelerator_state()
@explaining_memory("Lower `training.tokens_per_pass` and `batch_size`, or set `training.gradient_checkpointing`.")
def finetune(
    job: Job,
    base: Path,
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
    learner = Learner(base, job.training, job.spec)
    state = work / STATE
    result = work / "result"
    rows = Splits(splits, relabel=partial(learner.model.kind.relabelled, name=partial(_class_of, job)))
    steps = _schedule(job, learner, rows)
    rehearse(job, learner, base, rows.sample(next(iter(job.data)), "train").rows[:2])
    probe = [example for step in steps[:: len(steps) // 4 + 1] for example in step.examples[:8]]
    untrained = max(learner.loss(probe), _start(job, learner, rows, parent, probe))
    run = Run(
        id=uuid.uuid4().hex,
        key=job.key,
        name=job.name,
        parameters=job.parameters,
        data_hash=job.data_hash,
        git_commit=git_commit,
        started=int(time.time() * 1000),
        device=learner.device.type,
        examples=sum(len(step.examples) for step in steps),
        checkpoints={s.completes: s.completes if job.name == "online" else "." for s in steps if s.completes},
        parent=job.parent,
        lineage=job.lineage,
    )
    if state.exists():
        learner.load_state(state)
        with safe_open(state, "pt") as file:
            run = Run.parse(file.metadata()["run"].encode(), state)

    def refuse(finding: str) -> WeightsError:
        shutil.rmtree(work, ignore_errors=True)
        return WeightsError(f"The finetune for {job.name} diverged: {finding}. Lower `training.learning_rate`.")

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
            if learner.is_remote and len(unread) < _STEPS_BETWEEN_READS and not step.completes:
                continue
            losses = learner.devices.totals(unread)
            unread = []
            if bad := [place for place, loss in enumerate(losses) if not math.isfinite(loss)]:
                raise refuse(f"its loss is {losses[bad[0]]} at step {len(run.losses) + bad[0] + 1}")
            if step.completes:
                if not (trained := learner.loss(probe)) <= DIVERGED * untrained + _SLACK:
                    raise refuse(f"its loss rose from {untrained:.3g} to {trained:.3g}")
                if job.head:
                    learner.refit_head(job.head)
                learner.save(result / run.checkpoints[step.completes], job.base["model"], job.base["revision"])
            now = time.monotonic()
            run = run.model_copy(update={"losses": (*run.losses, *losses), "seconds": run.seconds + now - last_step})
            last_step = now
            if learner.devices.as_the_first_says(now - last_saved >= job.training.checkpoint_seconds):
                learner.save_state(state, {"run": run.to_bytes().decode()})
                last_saved = time.monotonic()
            watch(run)
            bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
            bar.update(len(losses))
    with learner.devices.first_writes() as writes:
        if writes:
            write_file(result / RECORD, json.dumps(run.model_dump(mode="json")).encode())


def _class_of(job: Job, label: str) -> str | None:
    """The label that a row is trained on, unless the job's head has no such class."""
    name = job.changes.name(label)
    return name if same_label(name) in map(same_label, job.spec.labels) else None


def _start(
    job: Job, learner: Learner, splits: Splits, parent: Mapping[str, Tensor] | None, probe: list[Example]
) -> float:
    """Put the model where the job starts, and return its loss there."""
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
        if job.amends:
            # Late or corrected rows are no fair sample of their period's labels, so their shares must teach nothing.
            usual = np.array([job.lineage["label_rows"].get(label, 0) + 1 for label in job.spec.labels])
            usual = usual / usual.sum()
            learner.offset_logits(np.log((truth.sum(0) + 10 * usual) / (truth.sum() + 10) / usual).tolist())
    if learner.restored and not parent:
        learner.fit_word_frequencies(kind.examples(learner.model, rows))
    return learner.loss(probe)


def _schedule(job: Job, learner: Learner, splits: Splits) -> list[Step]:
    """Every step of the run. The online run takes its months in order; any other shuffles all it has."""
    training = job.training
    rng = random.Random(job.training.seed)
    size = training.batch_size * training.accumulation
    task = learner.model.kind
    periods = [splits.sample(period, "train").rows for period in job.data]
    if job.earlier:
        periods.append(_replayed(job, task, splits, round((training.replay or 0) * len(periods[0]))))
    phases: dict[str, list[Sequence[Row]]] = {job.period: periods}
    if job.name == "online":
        rows = sorted((row for rows in periods for row in rows), key=_month)
        phases = {month.name: [list(group)] for month, group in groupby(rows, _month)}
    steps: list[Step] = []
    for period, groups in phases.items():
        examples = [e for rows in groups for e in task.examples(learner.model, rows)[: training.max_examples]]
        if not examples:
            raise InputError(f"The texts of {period} are too short to train on. Add data for it, or leave it out.")
        if task.answer == "summary":
            _warn_of_cut_answers(period, examples, learner)
        if training.balance and isinstance(task, Labelled):
            examples = task.balanced(examples, training.balance)
        shared = _shared_ends(examples)
        for _ in range(training.epochs_for(len(examples))):
            rng.shuffle(examples)
            shown = [_with_token_dropout(e, training.tokens_shown(len(e.source)), shared, rng) for e in examples]
            steps += map(Step, batches_for(shown, size, rng))
        steps[-1] = steps[-1]._replace(completes=period)
    return steps


def _warn_of_cut_answers(period: str, examples: Sequence[Example], learner: Learner) -> None:
    ends = learner.model.end_tokens
    if (share := sum(example.target[-1] not in ends for example in examples) / len(examples)) > 0.05:
        most = learner.model.spec.target_tokens
        warn(f"{share:.0%} of the answers of {period} are cut at {most} tokens. To keep them, raise `target_tokens`.")


def _shared_ends(examples: Sequence[Example]) -> tuple[int, int]:
    """How many tokens all inputs start with, and end with: special tokens and the prompt. Each is at least one."""
    starts = zip(*(example.source for example in examples), strict=False)
    ends = zip(*(reversed(example.source) for example in examples), strict=False)
    first, last = (len(list(takewhile(lambda tokens: len(set(tokens)) == 1, side))) for side in (starts, ends))
    return max(first, 1), max(last, 1)


def _with_token_dropout(example: Example, kept: int, shared: tuple[int, int], rng: random.Random) -> Example:
    """An example with only `kept` tokens of its input: the `shared` ends, and others at random, in their order."""
    source = example.source
    first, last = shared
    if not first + last < kept < len(source):
        return example
    inner = sorted(rng.sample(range(first, len(source) - last), kept - first - last))
    return example._replace(source=[*source[:first], *(source[place] for place in inner), *source[-last:]])


def batches_for(examples: list[Example], size: int, rng: random.Random) -> list[list[Example]]:
    """The examples of each step. Each holds texts of like length, which need less padding."""
    pool = size * _BATCHES_SORTED_TOGETHER
    pools = (sorted(examples[at : at + pool], key=lambda e: e.length) for at in range(0, len(examples), pool))
    examples = list(chain(*pools))
    found = [examples[start : start + size] for start in range(0, len(examples), size)]
    return rng.sample(found, len(found))


def _replayed(job: Job, task: Kind, splits: Splits, count: int) -> list[Row]:
    """Training rows of earlier periods, taken from each in turn: so many of any label, and some of each absent one."""
    turns = zip_longest(*(splits.rows(period, "train") for period in reversed(job.earlier)))
    rows = [row for turn in turns for row in turn if row]
    carried = (task.rows_with(rows, label)[:wanted] for label, wanted in job.absent.items())
    return [*rows[:count], *chain(*carried)]


def _month(row: Row) -> Period:
    """A row that is dated only by its year stays so."""
    date = Period.parse(row["date"])
    return date if date.length > 1 else period_of("month", date.start)
