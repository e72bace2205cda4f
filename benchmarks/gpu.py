"""Training, scoring and generation on a GPU, each beside its peer. Models are built from configs, so it is offline.

Without a GPU it is a rehearsal: the same jobs on tiny models, whose rates mean nothing.
"""

import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks import clients, synthetic
from benchmarks.harness import dense_finetune, resident
from pipelines.data.samples import Sample
from pipelines.project.bases import with_base_defaults
from pipelines.project.defaults import task_with
from pipelines.project.params import Task
from pipelines.scoring.scorer import Scorer, Trial
from pipelines.training.learner import Learner
from pipelines.training.models import ResidentBase
from pipelines.training.saving import save_result
from pipelines.training.schedule import batches_for
from registry import Registry
from registry.api import backend_of
from registry.tasks.attention import without_cudnn_attention
from registry.tasks.examples import Example
from registry.weights.device import best_device, free_unused_memory
from registry.weights.ingest.draft import Drafts

ON_A_GPU = torch.cuda.is_available()
_RATE = 1e-4
_SMALL_CARD = 23 << 30
_PAPER: dict[str, Any] = {"kind": "lm", "input_tokens": 128, "target_tokens": 128}
Steps = list[list[Example]]


class Recipe(NamedTuple):
    """A model, the keys of its task, and the typical lengths of its inputs and answers."""

    model: str
    keys: dict[str, Any]
    lengths: tuple[int, int]
    steps: int
    target: float


_CHAT = {"kind": "chat", "chat_template": False}
_CLASSIFIER: dict[str, Any] = {"kind": "classification", "labels": list("abcdefgh")}
_CLASSIFIER["training"] = {"head_learning_rate": 1e-3, "identity_pooler": False}  # As `Trainer` trains a head.
_FULL = {"method": "full", "batch_size": 2, "accumulation": 8}
RECIPES = {
    "minilm": Recipe("MiniLM", _CLASSIFIER, (56, 1), 60, 8),
    "t5": Recipe("T5-small", _PAPER | {"training": _FULL}, (112, 112), 60, 4),
    "chat": Recipe("360M", _CHAT, (170, 80), 24, 4),
    "7b": Recipe("7B", _CHAT, (170, 80), 16, 1.8),
}


def gpu(work: Path) -> Iterator[str]:
    """All the parts."""
    for name, part in PARTS.items():
        (work / name).mkdir()
        yield from part(work / name)
        free_unused_memory(best_device())


def _training(recipe: Recipe, work: Path) -> Iterator[str]:
    """Tokens a second, without padding, over a round of the same steps once both sides are warm."""
    base = resident(synthetic.saved(recipe.model, work / "base", tiny=not ON_A_GPU))
    task = with_base_defaults(task_with({"name": "task", "base": "base", **recipe.keys}), base.config)
    steps = _steps(recipe, task, base.config["vocab_size"])
    rounds = 2 if recipe.model == "7B" else 3  # A shape is captured at its second pass.
    tokens = sum(example.length for step in steps for example in step)
    learner = Learner(base, task.training, task.spec(task.labels))
    learner.passes.expect(10**9)
    seconds, loss = _our_rounds(learner, steps, rounds)
    shortcut = getattr(learner.passes._take, "name", "no shortcut")
    learner.passes.close()
    del learner
    learner = Learner(base, task.training, task.spec(task.labels))
    free_unused_memory(learner.device)
    their_seconds, their_loss = _trainer_rounds(learner, steps, rounds, work)
    del learner
    yield (
        f"train {recipe.model}, with {shortcut}: {tokens / seconds[-1]:,.0f} tokens/s against Trainer's "
        f"{tokens / their_seconds[-1]:,.0f}; {their_seconds[-1] / seconds[-1]:.1f} times, for a target of "
        f"{recipe.target}; loss {loss:.3f} against {their_loss:.3f}; warming up took {sum(seconds[:-1]):.0f} s "
        f"against {sum(their_seconds[:-1]):.0f}"
    )
    if recipe.model == "7B":
        yield _on_a_small_card(base, task, steps, work)


@without_cudnn_attention()
def _our_rounds(learner: Learner, steps: Steps, rounds: int) -> tuple[list[float], float]:
    """Each round's seconds, and the mean loss of the last."""
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        losses = learner.devices.totals([learner.step(step, _RATE) for step in steps])
        seconds.append(time.perf_counter() - start)
    return seconds, mean(losses)


@without_cudnn_attention()
def _trainer_rounds(learner: Learner, steps: Steps, rounds: int, work: Path) -> tuple[list[float], float]:
    """The same for `Trainer`, on the stock model that a learner starts from. It gets whole batches, ready padded."""
    from transformers import Trainer, TrainerCallback

    marks = []
    losses = []

    class Clock(TrainerCallback):  # type: ignore[misc]
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                marks.append(time.perf_counter())
                losses.append(logs["loss"])

    if not learner.training.dropout:
        for layer in learner.saved.modules():
            if isinstance(layer, torch.nn.Dropout):
                layer.p = 0
    batches = [_stock_batch(learner.runner, step) for step in steps] * rounds
    settings = {"learning_rate": _RATE, "lr_scheduler_type": "constant", "logging_steps": len(steps)}
    settings |= {"num_train_epochs": 1, "train_sampling_strategy": "sequential", "logging_nan_inf_filter": False}
    arguments = _arguments(work, per_device_train_batch_size=1, **settings)
    with redirect_stdout(sys.stderr):
        trainer = Trainer(learner.saved, arguments, lambda one: one[0], batches, callbacks=[Clock()])
        marks.append(time.perf_counter())
        trainer.train()
    return np.diff(marks).tolist(), losses[-1]


def _on_a_small_card(base: ResidentBase, task: Task, steps: Steps, work: Path) -> str:
    """The defaults under a cap, with one row of the greatest length, and then a score of the result."""
    longest = Example([9] * task.input_tokens, [20] * task.target_tokens)
    with _capped(_SMALL_CARD), without_cudnn_attention():
        learner = Learner(base, task.training, task.spec(()))
        seconds, loss = _our_rounds(learner, [*steps[:4], [longest, *steps[0][1:]]], 1)
        save_result(learner, work / "run", "base", None)
        learner.passes.close()
        del learner
        scorer = Scorer(Drafts(), work / "scores")
        scorer._resident = base.resident
        plan = synthetic.plan_of(work / "run", base.draft, task.spec(()), scorer.objects)
        rows = [{"text": text, "summary": text[:400]} for text in synthetic.texts(64, 170, base.config["vocab_size"])]
        (counts,) = scorer.counts([Trial(plan, task.spec(()), Sample(rows), scorer.types(plan.base, None))])
        peak = torch.cuda.max_memory_reserved() if ON_A_GPU else 0
    score = counts[:, 0].sum() / counts[:, 1].sum()
    return (
        f"7B in 23 GiB: five steps in {seconds[0]:.0f} s, loss {loss:.3f}; scored {score:.3f}; peak {peak / 1e9:.1f} GB"
    )


@contextmanager
def _capped(most_bytes: int) -> Iterator[None]:
    if not ON_A_GPU:
        yield
        return
    free_unused_memory(best_device())
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(min(most_bytes / torch.cuda.mem_get_info()[1], 1.0))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def _matrix(work: Path) -> Iterator[str]:
    """A cell of 800,000 tokens, after other models have met its sample. Every fourth pays for a dense switch."""
    from transformers import Trainer

    base = synthetic.saved("T5-small", work / "base", tiny=not ON_A_GPU)
    registry = Registry(work / "mlruns")
    for year in (2015, 2016):
        registry.add(dense_finetune(base, work / str(year), year), task="lm", period=year, base=base, **_PAPER)
    first, second = (registry.resolve("lm", year) for year in (2015, 2016))
    assert second.task
    count = 3200 if ON_A_GPU else 8
    vocabulary = second.model.config.vocab_size
    samples = [Sample([{"text": text} for text in synthetic.texts(count, 250, vocabulary, seed)]) for seed in range(4)]
    scorer = Scorer(Drafts(backend_of(registry).objects), work / "scores")
    for found in (first, second):
        trials = scorer.trials([(found.plan, second.task, sample) for sample in samples], None)
        start = time.perf_counter()
        counts = scorer.counts(trials)[0].sum(0)
        ours = (time.perf_counter() - start) / len(samples)
    with scorer.model(second.plan, trials[0].types) as model:
        examples = sorted(model.kind.examples(model, samples[0].rows), key=lambda example: example.length)
    batches = [_stock_batch(model.runner, examples[at : at + 256]) for at in range(0, len(examples), 256)]
    arguments = _arguments(work, per_device_eval_batch_size=1, prediction_loss_only=True)
    with redirect_stdout(sys.stderr), without_cudnn_attention():
        trainer = Trainer(second.model, arguments, lambda one: one[0])
        theirs = min((trainer.evaluate(batches) for _ in range(3)), key=lambda metrics: metrics["eval_runtime"])
    tokens = sum(example.length for example in examples)
    yield (
        f"a cell of T5-small: {tokens / ours:,.0f} tokens/s against Trainer.evaluate's "
        f"{tokens / theirs['eval_runtime']:,.0f}; {theirs['eval_runtime'] / ours:.1f} times, for a target of 1.5; "
        f"loss {counts[0] / counts[1]:.3f} against {theirs['eval_loss']:.3f}, which is a mean of batches"
    )


def _clients(work: Path) -> Iterator[str]:
    base = synthetic.saved("1B", work / "base", tiny=not ON_A_GPU)
    prompts = synthetic.texts(clients.CLIENTS, 40, 200)
    yield f"16 dates on 1B, for a target of 0.7: {clients.beside_generate(base, prompts, work)}"


def _steps(recipe: Recipe, task: Task, vocabulary: int) -> Steps:
    """Batches of like length, as training makes them. Lengths vary by a third, up to the task's limits."""
    rng = random.Random(0)
    size = task.training.batch_size * task.training.accumulation

    def tokens(typical: int, most: int) -> list[int]:
        length = min(max(round(rng.gauss(typical, typical / 3)), 2), most)
        return [3 + int(rng.paretovariate(0.3)) % (vocabulary - 3) for _ in range(length)]

    def example() -> Example:
        source = tokens(recipe.lengths[0], task.input_tokens)
        return Example(source, [source[0] % 8] if task.labels else tokens(recipe.lengths[1], task.target_tokens))

    return batches_for([example() for _ in range(size * (recipe.steps if ON_A_GPU else 3))], size, rng)


def _stock_batch(runner: Any, examples: Sequence[Example]) -> dict[str, torch.Tensor]:
    def padded(rows: list[list[int]], filler: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, filler)

    ids = [e.source + e.target if runner.is_decoder else e.source for e in examples]
    labels = padded([[-100] * len(e.source) + e.target if runner.is_decoder else e.target for e in examples], -100)
    return {
        "input_ids": padded(ids, 0),
        "attention_mask": padded([[1] * len(row) for row in ids], 0),
        "labels": labels[:, 0] if runner.has_classifier else labels,
    }


def _arguments(work: Path, **settings: Any) -> Any:
    from transformers import TrainingArguments

    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "remove_unused_columns": False}
    return TrainingArguments(str(work / "stock"), bf16=True, use_cpu=not ON_A_GPU, **quiet, **settings)


PARTS: dict[str, Callable[[Path], Iterator[str]]] = {
    **{f"gpu-{name}": partial(_training, recipe) for name, recipe in RECIPES.items()},
    "gpu-matrix": _matrix,
    "gpu-clients": _clients,
}
