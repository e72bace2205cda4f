"""Training beside the stock trainers, and the sizes of a real finetune."""

import contextlib
import random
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
    advisories,
    in_turns,
    load_t5,
    peer_process,
    resident,
    seconds,
    t5_small,
)
from pipelines.project.bases import with_base_defaults
from pipelines.project.defaults import task_with
from pipelines.project.params import Training
from pipelines.project.precision import for_training
from pipelines.training.learner import Learner
from pipelines.training.schedule import batches_for
from registry import Registry
from registry.data.reader import Reader
from registry.data.settings import Data
from registry.data.sources import Source
from registry.tasks.examples import Example
from registry.values.manifest import TaskSpec
from registry.weights.architecture import quietly
from registry.weights.device import best_device
from registry.weights.ingest.checkpoint import config_of, locate

SPEC = TaskSpec(kind="classification", prompt="text: ", labels=tuple(LABELS.values()))
_STEPS = 3
_BATCH = 16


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


def _has_bf16() -> bool:
    return for_training("auto", best_device()) == "bf16"


def _train(learner: Learner, examples: list[Example], batch: int, rate: float) -> None:
    for start in range(0, len(examples), batch):
        learner.step(examples[start : start + batch], rate * (1 - start / len(examples)))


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
