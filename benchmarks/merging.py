"""Building and switching models, against mergekit and PEFT."""

import json
import os
import shutil
import statistics
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import (
    Cost,
    dense_finetune,
    load_t5,
    lora_finetunes,
    mergekit,
    process,
    seconds,
    t5_small,
    typical,
)
from registry import Registry
from registry.weights.ingest.checkpoint import load_tensors, locate
from registry.weights.tensor import CHUNK, Array, Tensor
from registry.weights.tensorfile import write_tensors


def startup(work: Path) -> Iterator[str]:
    """How long the command and the library take to start."""
    for command in (["tvec", "--help"], [sys.executable, "-c", "import registry"]):
        yield f"{command[-1]}: {typical([process(*command) for _ in range(5)]).seconds:.3f} s"


def build(work: Path) -> Iterator[str]:
    """Two dense vectors on flan-t5-base. Each command is a whole process, and they take turns."""
    base, registry = locate("google/flan-t5-base"), Registry(work / "mlruns")
    runs = [dense_finetune(base, work / str(year), year) for year in (2015, 2020)]
    for run in runs:
        registry.add(run, task="news", period=run.name, base=base)
    (work / "plan.json").write_text(json.dumps(registry.resolve("news, 2018").plan.to_dict()))
    models = [{"model": str(run), "parameters": {"weight": w}} for run, w in zip(runs, (0.4, 0.6), strict=True)]
    recipe = {"merge_method": "task_arithmetic", "base_model": str(base), "models": models, "dtype": "float32"}
    (work / "merge.yaml").write_text(json.dumps(recipe))
    where = ("--registry", work / "mlruns", "--out")
    commands = {
        "mergekit": (mergekit("mergekit-yaml"), work / "merge.yaml"),
        "tvec build": ("tvec", "build", work / "plan.json", *where),
        "tvec resolve": ("tvec", "resolve", "news, 2018", *where),
    }
    costs: dict[str, list[Cost]] = {name: [] for name in commands}
    for _ in range(3):
        for name, command in commands.items():
            shutil.rmtree(work / name, ignore_errors=True)
            os.sync()
            costs[name].append(process(*command, work / name))
    for name, found in costs.items():
        ratio = typical(costs["mergekit"]).seconds / typical(found).seconds
        yield f"{name}: {typical(found)}; {ratio:.1f} times mergekit's speed"
    ours, theirs = load_tensors(work / "tvec build"), load_tensors(work / "mergekit")
    worst = max(float((np.abs(t.whole() - theirs[n].whole()) / (1 + np.abs(t.whole()))).max()) for n, t in ours.items())
    if worst > 1e-6:
        raise AssertionError(f"The outputs differ by {worst}.")
    yield f"the outputs agree to {worst:.1e}"


def large(work: Path) -> Iterator[str]:
    """A synthetic Llama of 1 GB, and one of ten times that or as much as the disk holds."""
    for gigabytes in (1, min(10, int(shutil.disk_usage(work).free / 6.5e9))):
        folder = work / "large"
        base, where = _llama(folder / "base", 5 * gigabytes), ("--registry", folder / "mlruns")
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


def apply(work: Path) -> Iterator[str]:
    """Two LoRA vectors on t5-small. Both sides start from a loaded base."""
    import peft
    import torch

    runs, registry = lora_finetunes([work / "2015", work / "2020"]), Registry(work / "mlruns")
    for run in runs:
        registry.add(run, task="news", period=run.name, base=t5_small())

    def with_peft(base: torch.nn.Module) -> None:
        model = peft.PeftModel.from_pretrained(base, runs[0], "first")
        model.load_adapter(runs[1], "second")
        model.add_weighted_adapter(["first", "second"], [0.4, 0.6], "sum", combination_type="cat")
        model.set_adapter("sum")
        model.merge_and_unload()

    theirs = []
    for _ in range(5):
        theirs.append(seconds(partial(with_peft, merged := load_t5())))
    model, plans = load_t5(), [registry.resolve("news", year) for year in (2016, 2018)]
    first = seconds(partial(plans[1].apply, model))
    ours = statistics.median(seconds(partial(plans[number % 2].apply, model)) for number in range(40))
    torch.testing.assert_close(model.state_dict(), merged.state_dict(), atol=1e-5, rtol=1e-5)
    fresh = statistics.median(
        seconds(partial(registry.resolve("news", f"2017-{m}").apply, model)) for m in range(1, 13)
    )
    yield f"PEFT: {1000 * statistics.median(theirs):.0f} ms"
    for name, cost in (("apply", ours), ("apply, a plan not used before", fresh), ("a model's first apply", first)):
        yield f"{name}: {1000 * cost:.1f} ms; {statistics.median(theirs) / cost:.1f} times PEFT's speed"


class _Noise(Tensor):
    values = np.random.default_rng(0).standard_normal(2 * CHUNK, np.float32) * np.float32(0.02)

    def __init__(self, shape: tuple[int, ...], seed: int) -> None:
        self.dtype, self.shape, self.seed = "F32", shape, seed

    def chunk(self, index: int, slot: str = "read") -> Array:
        start, extent = (self.seed * 1009 + index) % CHUNK, self.extent(index)
        return self.values[start : start + extent.stop - extent.start]


def _llama(folder: Path, layers: int) -> Path:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(vocab_size=1000, hidden_size=2048, intermediate_size=5376, num_hidden_layers=layers)
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    with torch.device("meta"):
        state = LlamaForCausalLM(config).state_dict()
    write_tensors(
        folder / "model.safetensors", {n: _Noise(tuple(t.shape), s) for s, (n, t) in enumerate(state.items())}
    )
    return folder
