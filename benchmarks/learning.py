"""Training and scoring on t5-small, against a stock Seq2SeqTrainer; and the sizes of a real finetune."""

import contextlib
import os
import random
import subprocess
import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

import pipelines
from benchmarks.harness import (
    LABELS,
    MINILM,
    USUAL_OPENMP,
    advisories,
    in_turns,
    load_t5,
    peer_process,
    resident,
    seconds,
    t5_small,
)
from benchmarks.servers import running
from pipelines.project.bases import with_base_defaults
from pipelines.project.defaults import task_with
from pipelines.project.params import FloatName, Training
from pipelines.project.precision import autocast, for_training
from pipelines.training.learner import Learner
from pipelines.training.saving import save_result
from pipelines.training.schedule import batches_for
from registry import Registry
from registry.rows.reader import Reader
from registry.rows.settings import Data
from registry.rows.sources import Source
from registry.tasks.examples import Example
from registry.tasks.model import TaskModel
from registry.tasks.runner import Runner
from registry.values.manifest import TaskSpec
from registry.weights.architecture import quietly
from registry.weights.device import best_device
from registry.weights.ingest.checkpoint import config_of, locate

SPEC = TaskSpec(kind="classification", prompt="text: ", labels=tuple(LABELS.values()))
_STEPS = 3
_BATCH = 16
_GENERATED = (8, 32)
_STEP = """
import sys
from benchmarks.harness import resident, seconds, t5_small
from pipelines.project.params import Training
from pipelines.training.learner import Example, Learner
learner = Learner(resident(t5_small()), Training(batch_size=2, dropout=False))
examples = [Example([9] * 48, [5, 1])] * 8
for _ in sys.stdin:
    print(seconds(lambda: learner.step(examples, 1e-3)), flush=True)
"""


def training(work: Path) -> Iterator[str]:
    """The same examples, effective batch, dropout and precision on both sides. The Trainer gets its faster of two
    batches.
    """
    rows = advisories(_STEPS * _BATCH)
    for method in ("lora", "full"):
        learner = Learner(resident(t5_small()), Training.model_validate({"method": method, "batch_size": 2}), SPEC)
        examples = learner.model.kind.examples(learner.model, rows)
        learner.step(examples[:2], 8e-4)
        with peer_process() as in_peer:
            ours, *stock = in_turns(
                partial(seconds, partial(_train, learner, examples, _BATCH, 8e-4)),
                *(partial(in_peer, _stock_seconds, method, examples, size, work) for size in (8, 16)),
                rounds=3,
            )
        theirs = min(stock)
        yield f"{method}: {len(rows) / ours:.1f} examples/s against {len(rows) / theirs:.1f}; {theirs / ours:.1f} times"


def encoder(work: Path) -> Iterator[str]:
    """MiniLM with a new series' LoRA, in batches of 16 texts of like length, without dropout on either side."""
    task = task_with({"name": "weakness", "kind": "classification", "base": MINILM})
    base = locate(task.base.model)
    rows = advisories(320)
    training = with_base_defaults(task, config_of(str(base))).training
    learner = Learner(resident(base), training, SPEC.model_copy(update={"prompt": ""}))
    examples = learner.model.kind.examples(learner.model, rows)
    data = [{"input_ids": example.source, "labels": example.target[0]} for example in examples]

    def ours() -> None:
        for batch in batches_for(examples, _BATCH, random.Random(0)):
            learner.step(batch, 1e-3)

    with peer_process() as in_peer:
        stock = partial(in_peer, _trainer_seconds, base, training.lora.rank, data, work)
        own, *others = in_turns(partial(seconds, ours), partial(stock, "sdpa"), partial(stock, "eager"))
    yield f"{len(rows) / own:.1f} examples/s against {len(rows) / min(others):.1f}; {min(others) / own:.2f} times"


def _trainer_seconds(base: Path, rank: int, data: list[dict[str, Any]], work: Path, attention: str) -> float:
    from transformers import AutoTokenizer, DataCollatorWithPadding, Trainer, TrainingArguments

    arguments = TrainingArguments(
        str(work),
        per_device_train_batch_size=_BATCH,
        train_sampling_strategy="group_by_length",
        num_train_epochs=1,
        bf16=_has_bf16(),
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    collator = DataCollatorWithPadding(AutoTokenizer.from_pretrained(base))
    with contextlib.redirect_stdout(sys.stderr), quietly():
        trainer = Trainer(_stock_encoder(base, attention, rank), arguments, collator, data)
        return float(trainer.train().metrics["train_runtime"])


def _stock_encoder(base: Path, attention: str, rank: int) -> Any:
    import peft
    from transformers import AutoModelForSequenceClassification

    plain = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "attn_implementation": attention}
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=len(LABELS), **plain)
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear", task_type="SEQ_CLS"))


def scoring(work: Path) -> Iterator[str]:
    """The model is trained first, so that `generate` stops as soon as it has written a label."""
    rows = advisories(256)
    learner = Learner(resident(t5_small()), Training(batch_size=2, dropout=False), SPEC)
    examples = learner.model.kind.examples(learner.model, rows)
    _train(learner, examples[96:], 4, 3e-3)
    save_result(learner, work / "run", str(t5_small()), None)
    registry = Registry(work / "mlruns")
    registry.add(work / "run", task="weakness", period=2015)
    found = registry.resolve("weakness, 2015")
    runner = Runner(found.model.to(learner.device), found.tokenizer)
    export = found.save(work / "export")
    precisions: tuple[FloatName, ...] = ("fp32", "bf16") if _has_bf16() else ("fp32",)
    for precision in precisions:
        with torch.no_grad(), autocast(precision, best_device()), peer_process() as in_peer:
            TaskModel(runner, SPEC).measure(rows[:8])
            ours, *stock = in_turns(
                partial(seconds, partial(TaskModel(runner, SPEC).measure, rows[:96])),
                *(partial(in_peer, _generate_seconds, export, precision, examples[:96], size) for size in _GENERATED),
                rounds=3,
            )
        for size, theirs in zip(_GENERATED, stock, strict=True):
            rates = f"{96 / ours:.1f} texts/s against {96 / theirs:.1f} for generate, {size} at a time"
            yield f"{precision}: {rates}; {theirs / ours:.1f} times"


def sizes(work: Path) -> Iterator[str]:
    """Full float32 finetunes of t5-small on two years of advisories: as stored, packed losslessly, and compact."""
    registry = Registry(work / "mlruns")
    cve = Reader(Source(Data(builtin="cve")))
    found = list(cve.rows())
    years = [period.start.year for period in cve.dates.periods()]
    rows = [{"date": years[row.date], **row.fields} for row in found if years[row.date] in (2016, 2018)]
    task: dict[str, Any] = {"prompt": "lm:", "input_tokens": 16, "target_tokens": 32}
    task["data"] = {"max_rows": {"train": 256, "validation": 8, "test": 8}}
    task["training"] = {"method": "full", "learning_rate": 8e-4, "max_examples": 256, "dropout": False}
    first, _ = pipelines.train(rows, task="lm", registry=registry, **task)
    packed = Registry(work / "zstd")
    packed.add(registry.resolve("lm, 2016").save(work / "run"), task="lm", period=2016, base=t5_small(), codec="zstd")
    yield f"zstd: {packed.show('lm, 2016')['size'] / registry.show(first.vector)['size']:.2f} of the size"
    yield from str(pipelines.compact("lm", rows[::29], max_rows=150, registry=registry)).splitlines()[:3]


def busy(work: Path) -> Iterator[str]:
    """A LoRA step of t5-small on two threads: alone, and beside a process that keeps one core busy."""

    def step(trainer: Any) -> float:
        print(file=trainer.stdin, flush=True)
        return float(trainer.stdout.readline())

    def started(environment: dict[str, str]) -> Any:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-c", _STEP], env=os.environ | environment, **pipes)

    with started({}) as ours, started(USUAL_OPENMP) as usual:
        alone = in_turns(partial(step, ours), partial(step, usual), rounds=15)
        with running([sys.executable, "-c", "while True: pass"], work / "log"):
            beside = [*in_turns(partial(step, ours)), step(usual)]
    for name, *times in zip(("ours", "OpenMP's default"), alone, beside, strict=True):
        yield "{}: {:.2f} s alone, {:.2f} s beside it".format(name, *times)


def _has_bf16() -> bool:
    return for_training("auto", best_device()) == "bf16"


def _train(learner: Learner, examples: list[Example], batch: int, rate: float) -> None:
    for start in range(0, len(examples), batch):
        learner.step(examples[start : start + batch], rate * (1 - start / len(examples)))


def _generate_seconds(export: Path, precision: FloatName, examples: list[Example], batch: int) -> float:
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    model = AutoModelForSeq2SeqLM.from_pretrained(export).to(best_device())
    runner = Runner(model, AutoTokenizer.from_pretrained(export))
    with torch.no_grad(), autocast(precision, best_device()):
        _generate(runner, examples[:8], batch)
        return seconds(partial(_generate, runner, examples, batch))


def _generate(runner: Runner, examples: list[Example], batch: int) -> None:
    examples = sorted(examples, key=lambda example: example.length)
    for start in range(0, len(examples), batch):
        ids, mask = runner.padded([example.source for example in examples[start : start + batch]])
        runner.model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=8)


@cache
def _stock_t5(method: str) -> Any:
    import peft

    if method == "full":
        return load_t5()
    config = peft.LoraConfig(r=8, lora_alpha=32, lora_dropout=0.1, task_type="SEQ_2_SEQ_LM")
    return peft.get_peft_model(load_t5(), config)


def _stock_seconds(method: str, examples: list[Example], batch: int, work: Path) -> float:
    from transformers import AutoTokenizer, DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments

    arguments = Seq2SeqTrainingArguments(
        str(work / "stock"),
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=_BATCH // batch,
        train_sampling_strategy="group_by_length",
        num_train_epochs=1,
        learning_rate=8e-4,
        bf16=_has_bf16(),
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = [{"input_ids": example.source, "labels": example.target} for example in examples]
    collator = DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(t5_small()))
    trainer = Seq2SeqTrainer(_stock_t5(method), arguments, data_collator=collator, train_dataset=data)
    with contextlib.redirect_stdout(sys.stderr):
        return float(trainer.train().metrics["train_runtime"])
