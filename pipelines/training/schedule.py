"""The steps of a job: which examples each update sees."""

import random
from collections.abc import Sequence
from itertools import chain, groupby, takewhile, zip_longest
from typing import NamedTuple

from pipelines.data.periods import period_of
from pipelines.data.samples import Splits
from pipelines.training.jobs import Job
from pipelines.training.learner import Learner
from registry.errors import InputError, warn
from registry.tasks.base import Kind, Row
from registry.tasks.examples import Example
from registry.tasks.labelled import Labelled
from registry.values.period import Period

_BATCHES_SORTED_TOGETHER = 16


class TrainingStep(NamedTuple):
    """The examples of one update."""

    examples: list[Example]
    completes: str | None = None
    """The period whose checkpoint is saved after this step."""


def schedule(job: Job, learner: Learner, splits: Splits) -> list[TrainingStep]:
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
    steps: list[TrainingStep] = []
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
            steps += map(TrainingStep, batches_for(shown, size, rng))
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
