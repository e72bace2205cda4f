"""Training and scoring on t5-small, against a stock Seq2SeqTrainer; and the size of a real finetune."""

import contextlib
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import LABELS, advisories, in_turns, load_t5, seconds, t5_small
from pipelines.project.params import Precision, Training
from pipelines.training.learner import Learner
from pipelines.training.precision import autocast, uses_bf16
from registry import Registry
from registry.tasks import classification
from registry.tasks.runner import Example, Runner
from registry.values.manifest import TaskSpec

SPEC = TaskSpec(kind="classification", prompt="text: ", labels=tuple(LABELS.values()))
_STEPS, _BATCH = 5, 16
_GENERATED = (2, 32)


def training(work: Path) -> Iterator[str]:
    """The same examples, effective batch, dropout and precision on both sides. The stock batch is 2 × 8."""
    import peft

    rows = advisories(_STEPS * _BATCH)
    for method in ("lora", "full"):
        learner = Learner(t5_small(), Training.model_validate({"method": method}))
        examples = classification.examples(learner.runner, SPEC, rows)
        learner.step(examples[:2], 8e-4)
        model = load_t5()
        if method == "lora":
            config = peft.LoraConfig(r=8, lora_alpha=32, lora_dropout=0.1, task_type="SEQ_2_SEQ_LM")
            model = peft.get_peft_model(model, config)
        ours, theirs = in_turns(
            partial(seconds, partial(_train, learner, examples, _BATCH, 8e-4)),
            partial(_stock_seconds, model, learner.runner.tokenizer, examples, work),
        )
        yield f"{method}: {len(rows) / ours:.1f} examples/s against {len(rows) / theirs:.1f}; {theirs / ours:.1f} times"


def scoring(work: Path) -> Iterator[str]:
    """The model is trained first, so that `generate` stops as soon as it has written a label."""
    rows, learner = advisories(256), Learner(t5_small(), Training(dropout=False))
    examples = classification.examples(learner.runner, SPEC, rows)
    _train(learner, examples[96:], 4, 3e-3)
    learner.save(work / "run", str(t5_small()), None)
    registry = Registry(work / "mlruns")
    registry.add(work / "run", task="weakness", period=2015)
    found = registry.resolve("weakness, 2015")
    runner = Runner(found.model.to(learner.device), found.tokenizer)
    precisions: tuple[Precision, ...] = ("fp32", "bf16") if uses_bf16("auto") else ("fp32",)
    for precision in precisions:
        with torch.no_grad(), autocast(precision):
            classification.measure(runner, SPEC, rows[:8])
            ours, *stock = in_turns(
                partial(seconds, partial(classification.measure, runner, SPEC, rows[:96])),
                *(partial(seconds, partial(_generate, runner, examples[:96], size)) for size in _GENERATED),
            )
        for size, theirs in zip(_GENERATED, stock, strict=True):
            rates = f"{96 / ours:.1f} texts/s against {96 / theirs:.1f} for generate, {size} at a time"
            yield f"{precision}: {rates}; {theirs / ours:.1f} times"


def codecs(work: Path) -> Iterator[str]:
    """A full float32 finetune of 32 steps, at the paper's learning rate."""
    learner = Learner(t5_small(), Training(method="full", dropout=False))
    _train(learner, classification.examples(learner.runner, SPEC, advisories(32 * 4)), 4, 8e-4)
    learner.save(work / "run", None, None)
    for codec in ("raw", "zstd"):
        registry = Registry(work / codec)
        registry.add(work / "run", task="news", period=2015, base=t5_small(), codec=codec)
        share = registry.show("news, 2015")["size"] / (work / "run/model.safetensors").stat().st_size
        cost = seconds(partial(registry.resolve("news, 2015").save, work / f"out-{codec}"))
        yield f"{codec}: {share:.3f} of the checkpoint; saved in {cost:.2f} s"


def _train(learner: Learner, examples: list[Example], batch: int, rate: float) -> None:
    for start in range(0, len(examples), batch):
        learner.step(examples[start : start + batch], rate * (1 - start / len(examples)))


def _generate(runner: Runner, examples: list[Example], batch: int) -> None:
    for start in range(0, len(examples), batch):
        ids, mask = runner.padded([example.source for example in examples[start : start + batch]])
        runner.model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=8)


def _stock_seconds(model: Any, tokenizer: Any, examples: list[Example], work: Path) -> float:
    from transformers import DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments

    arguments = Seq2SeqTrainingArguments(
        str(work / "stock"),
        per_device_train_batch_size=2,
        gradient_accumulation_steps=8,
        num_train_epochs=1,
        learning_rate=8e-4,
        bf16=uses_bf16("auto"),
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = [{"input_ids": example.source, "labels": example.target} for example in examples]
    trainer = Seq2SeqTrainer(model, arguments, data_collator=DataCollatorForSeq2Seq(tokenizer), train_dataset=data)
    with contextlib.redirect_stdout(sys.stderr):
        return float(trainer.train().metrics["train_runtime"])
