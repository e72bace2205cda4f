"""Large models, built from a config, so that these run without a network. They use a GPU if there is one."""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import dense_finetune, process, seconds
from registry import Registry
from registry.values.manifest import DType
from registry.weights.tensor import CHUNK, NUMPY, Array, Tensor
from registry.weights.tensorfile import write_tensors


def large(work: Path) -> Iterator[str]:
    """A synthetic Llama of 1 GB, and one of ten times that or as much as the disk holds."""
    for gigabytes in (1, min(10, int(shutil.disk_usage(work).free / 6.5e9))):
        folder = work / "large"
        base = _llama(folder / "base", 5 * gigabytes)
        where = ("--registry", folder / "mlruns")
        size = (base / "model.safetensors").stat().st_size / 1e9
        for year in (2015, 2020):
            run = dense_finetune(base, folder / "run", year)
            os.sync()
            added = process("tvec", "add", run, "--base", base, "--task", "news", "--period", year, *where)
            shutil.rmtree(run)
        (folder / "plan.json").write_text(json.dumps(Registry(where[1]).resolve("news, 2018").plan.to_dict()))
        built = process("tvec", "build", folder / "plan.json", "--out", folder / "out", *where)
        yield f"{size:.1f} GB: add {added}; build {built}"
        shutil.rmtree(folder)


def billion(work: Path) -> Iterator[str]:
    """A bf16 Llama of a billion parameters. Each job is a process, with a bound on its memory."""
    size = (_llama(work / "base", 21, "BF16") / "model.safetensors").stat().st_size / 1e9
    yield f"weights: {size:.2f} GB, so the bound is {2 * size + 1:.2f} GB"
    for job in ("train", "score", "resolve"):
        cost = process(sys.executable, "-m", __name__, job, work)
        yield f"{job}: {cost}{(work / 'said').read_text()}"


def _train(work: Path) -> str:
    from pipelines.project.params import Training
    from pipelines.training.learner import Learner
    from registry.tasks.examples import Example

    learner = Learner(work / "base", Training(batch_size=2, precision="bf16", gradient_checkpointing=True))
    took = 0.0
    for year in (2015, 2020):
        took = seconds(lambda: learner.step([Example([9] * 4, [5, 6, 7, 1])], 1e-3))
        learner.save(work / f"ft-{year}", str(work / "base"), None)
    return f"; a LoRA step takes {took:.2f} s"


def _score(work: Path) -> str:
    from pipelines.data.samples import Sample
    from pipelines.scoring.scorer import Scorer, Trial
    from registry.api import backend_of
    from registry.weights.ingest.draft import Drafts

    registry = Registry(work / "mlruns")
    registry.add(work / "ft-{period}", task="lm")
    scorer = Scorer(Drafts(backend_of(registry).objects), work / "scores")
    found = registry.resolve("lm, 2018")
    assert found.task
    rows = Sample([{"text": "a b c d " * 4}] * 4)
    scorer.counts([Trial(registry.resolve("lm", year).plan, found.task, rows, "fp32") for year in (2016, 2018)])
    return "; two sums in float32, after adding both vectors"


def _resolve(work: Path) -> str:
    found = Registry(work / "mlruns").resolve("lm, 2018")
    return f"; the model loads in {seconds(lambda: found.model):.1f} s"


class _Noise(Tensor):
    def __init__(self, values: Array, dtype: DType, shape: tuple[int, ...], seed: int) -> None:
        self.values = values
        self.dtype = dtype
        self.shape = shape
        self.seed = seed

    def chunk(self, index: int, slot: str = "read") -> Array:
        start = (self.seed * 1009 + index) % CHUNK
        extent = self.extent(index)
        return self.values[start : start + extent.stop - extent.start]


def _llama(folder: Path, layers: int, dtype: DType = "F32") -> Path:
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    config = LlamaConfig(vocab_size=1000, hidden_size=2048, intermediate_size=5376, num_hidden_layers=layers)
    config.architectures = ["LlamaForCausalLM"]
    config.dtype = NUMPY[dtype].name
    config.save_pretrained(folder)
    words: Any = Tokenizer(models.WordLevel({word: number for number, word in enumerate("?.abcd")}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token=".").save_pretrained(folder)
    with torch.device("meta"):
        state = LlamaForCausalLM(config).state_dict()
    values = (np.random.default_rng(0).standard_normal(2 * CHUNK) * 0.02).astype(NUMPY[dtype])
    tensors = {name: _Noise(values, dtype, tuple(t.shape), seed) for seed, (name, t) in enumerate(state.items())}
    write_tensors(folder / "model.safetensors", tensors)
    return folder


if __name__ == "__main__":
    import torch

    said = {"train": _train, "score": _score, "resolve": _resolve}[sys.argv[1]](Path(sys.argv[2]))
    gpu = f"; {torch.cuda.max_memory_allocated() / 1e9:.2f} GB on the GPU" if torch.cuda.is_available() else ""
    Path(sys.argv[2], "said").write_text(said + gpu)
