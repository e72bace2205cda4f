"""Building and switching models, against mergekit and PEFT."""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import (
    Cost,
    dense_finetune,
    in_turns,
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

_ONE_OFF = """
tvec add "$0" --task news --base "$1" --registry "$2/mlruns" &&
tvec resolve "news, 2018" --registry "$2/mlruns" --out "$2/model"
"""


def startup(work: Path) -> Iterator[str]:
    """How long the command and the library take to start."""
    for command in (["tvec", "--help"], [sys.executable, "-c", "import registry"]):
        yield f"{command[-1]}: {typical([process(*command) for _ in range(5)]).seconds:.3f} s"


def build(work: Path) -> Iterator[str]:
    """Two dense vectors on flan-t5-base. Each command is a whole process, and they take turns."""
    base = locate("google/flan-t5-base")
    registry = Registry(work / "mlruns")
    runs = [dense_finetune(base, work / f"ft-{year}", year) for year in (2015, 2020)]
    for run in runs:
        registry.add(run, task="news", period=run.name[3:], base=base)
    (work / "plan.json").write_text(json.dumps(registry.resolve("news, 2018").plan.to_dict()))
    models = [{"model": str(run), "parameters": {"weight": w}} for run, w in zip(runs, (0.4, 0.6), strict=True)]
    recipe = {"merge_method": "task_arithmetic", "base_model": str(base), "models": models, "dtype": "float32"}
    (work / "merge.yaml").write_text(json.dumps(recipe))
    where = ("--registry", work / "mlruns", "--out")
    commands = {
        "mergekit": (mergekit(), work / "merge.yaml"),
        "tvec build": ("tvec", "build", work / "plan.json", *where),
        "tvec merge": ("tvec", "merge", *runs, "--weights", "0.4,0.6", "--out"),
        "cp of one model": ("sh", "-c", 'cp -r "$0" "$1" && sync -f "$1"', runs[0]),
        "one-off: add, then resolve": ("sh", "-c", _ONE_OFF, work / "ft-{period}", base),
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
    theirs = load_tensors(work / "mergekit")
    ours = [load_tensors(work / name) for name in ("tvec build", "tvec merge")]
    pairs = ((tensor.whole(), theirs[name].whole()) for own in ours for name, tensor in own.items())
    worst = max(float((np.abs(own - other) / (1 + np.abs(own))).max()) for own, other in pairs)
    if worst > 1e-6:
        raise AssertionError(f"The outputs differ by {worst}.")
    yield f"the outputs agree to {worst:.1e}"


def apply(work: Path) -> Iterator[str]:
    """Two LoRA vectors on t5-small, merged into a loaded base. Only a cold switch reads them from disk."""
    import peft
    import torch

    runs = lora_finetunes([work / "2015", work / "2020"])
    for run in runs:
        Registry(work / "mlruns").add(run, task="news", period=run.name, base=t5_small())

    def peft_merge(model: Any, share: float) -> None:
        model.add_weighted_adapter(["first", "second"], [share, 1 - share], "sum", combination_type="cat")
        model.set_adapter("sum")
        model.merge_adapter()

    def peft_cold(base: Any) -> None:
        loaded.append(peft.PeftModel.from_pretrained(base, runs[0], "first"))
        loaded[-1].load_adapter(runs[1], "second")
        peft_merge(loaded[-1], 0.4)

    def peft_warm() -> None:
        loaded[-1].unmerge_adapter()
        loaded[-1].set_adapter("first")
        loaded[-1].delete_adapter("sum")
        peft_merge(loaded[-1], 0.4)

    def ours_cold(model: Any) -> None:
        Registry(work / "mlruns").resolve("news, 2018").apply(model)

    loaded: list[Any] = []
    registry = Registry(work / "mlruns")
    model = load_t5()
    months = (f"{2016 + n // 12}-{1 + n % 12}" for n in count())
    registry.resolve("news", next(months)).apply(model)
    cold = in_turns(lambda: seconds(partial(ours_cold, load_t5())), lambda: seconds(partial(peft_cold, load_t5())))
    warm = in_turns(
        lambda: seconds(lambda: registry.resolve("news", next(months)).apply(model)), lambda: seconds(peft_warm)
    )
    loaded[-1].unmerge_adapter()
    wanted = loaded[-1].merge_and_unload().state_dict()
    torch.testing.assert_close(registry.resolve("news, 2018").apply(model).state_dict(), wanted, atol=1e-4, rtol=1e-4)
    for name, (ours, theirs) in {"cold": cold, "warm, to new weights": warm}.items():
        yield f"{name}: {1000 * ours:.0f} ms against {1000 * theirs:.0f} ms for PEFT"
