"""Large models, built from a config, so that these run without a network. They use a GPU if there is one."""

import json
import sys
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.harness import process, resident, seconds
from benchmarks.synthetic import llama, texts
from registry import Registry


def billion(work: Path) -> Iterator[str]:
    """A bf16 Llama of a billion parameters. Each job is a process, with a bound on its memory."""
    size = (llama(work / "base", 21, "BF16") / "model.safetensors").stat().st_size / 1e9
    yield f"weights: {size:.2f} GB, so the bound is {2 * size + 1:.2f} GB"
    for job in ("train", "score", "resolve", "periods"):
        cost = process(sys.executable, "-m", __name__, job, work)
        yield f"{job}: {cost}{(work / 'said').read_text()}"


def _train(work: Path) -> str:
    from pipelines.project.params import Training
    from pipelines.training.learner import Learner
    from pipelines.training.saving import save_result
    from registry.tasks.examples import Example

    learner = Learner(resident(work / "base"), Training(batch_size=2, precision="bf16", gradient_checkpointing=True))
    took = 0.0
    for year in (2015, 2020):
        took = seconds(lambda: learner.step([Example([9] * 4, [5, 6, 7, 1])], 1e-3))
        save_result(learner, work / f"ft-{year}", str(work / "base"), None)
    return f"; a LoRA step takes {took:.2f} s"


def _score(work: Path) -> str:
    from pipelines.data.samples import Sample
    from pipelines.scoring.scorer import FloatTypes, Scorer, Trial
    from registry.api import backend_of
    from registry.weights.ingest.draft import Drafts

    registry = Registry(work / "mlruns")
    registry.add(work / "ft-{period}", task="lm")
    scorer = Scorer(Drafts(backend_of(registry).objects), work / "scores")
    found = registry.resolve("lm, 2018")
    assert found.task
    rows = Sample([{"text": text} for text in texts(4, 16, 1000)])
    scorer.counts([Trial(registry.resolve("lm", year).plan, found.task, rows, FloatTypes()) for year in (2016, 2018)])
    return "; two sums in float32, after adding both vectors"


def _resolve(work: Path) -> str:
    found = Registry(work / "mlruns").resolve("lm, 2018")
    return f"; the model loads in {seconds(lambda: found.model):.1f} s"


def _periods(work: Path) -> str:
    """One call of `train` with the defaults on three periods, each of 8 rows to train on and 20 held out."""
    import pipelines
    from pipelines.series import running
    from pipelines.training.learner import Learner

    for year in (2015, 2016, 2017):
        rows = iter(texts(28, 8, 1000, year))
        for split, count in {"train": 8, "validation": 10, "test": 10}.items():
            (folder := work / "rows" / str(year)).mkdir(parents=True, exist_ok=True)
            (folder / f"{split}.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in islice(rows, count)))
    outside: list[float] = []
    publish = running._train
    step = Learner.step

    def timed_period(*given: Any, **named: Any) -> Any:
        outside.append(-time.perf_counter())
        done = publish(*given, **named)
        outside[-1] += time.perf_counter()
        return done

    def timed_step(*given: Any) -> Any:
        outside[-1] += time.perf_counter()
        float(loss := step(*given))
        outside[-1] -= time.perf_counter()
        return loss

    with patch.object(running, "_train", timed_period), patch.object(Learner, "step", timed_step):
        table = work / "rows" / "{period}" / "{split}.jsonl"
        pipelines.train(table, task="lm", base=work / "base", registry=work / "periods")
    return f"; outside their steps, the periods take {', '.join(f'{own:.1f} s' for own in outside)}"


if __name__ == "__main__":
    import torch

    said = {"periods": _periods, "train": _train, "score": _score, "resolve": _resolve}[sys.argv[1]](Path(sys.argv[2]))
    gpu = f"; {torch.cuda.max_memory_allocated() / 1e9:.2f} GB on the GPU" if torch.cuda.is_available() else ""
    Path(sys.argv[2], "said").write_text(said + gpu)
