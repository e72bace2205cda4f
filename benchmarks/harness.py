"""Timing, and the models and texts that the benchmarks share."""

import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from unittest.mock import patch

import numpy as np
from filelock import FileLock, Timeout

from registry.store.files import read_json, write_json
from registry.weights.ingest.checkpoint import load_files, load_tensors, locate
from registry.weights.tensor import CHUNK, Array, Tensor
from registry.weights.tensorfile import write_tensors

if TYPE_CHECKING:
    from pipelines.training.models import ResidentBase

HOME = Path(".tvec/bench").resolve()
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
LABELS = {"CWE-79": "script", "CWE-119": "memory", "CWE-20": "input", "CWE-200": "exposure", "CWE-89": "database"}
USUAL_OPENMP = {"GOMP_SPINCOUNT": "300000"}
"""OpenMP's own setting, which importing `registry` lowers."""

# A child's peak memory starts at its parent's, so a bare interpreter stands between.
_LAUNCHER = """
import json, os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print("\\n" + json.dumps([time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6]))
sys.exit(bool(status))
"""


class Cost(NamedTuple):
    """What a process took: time, and peak memory."""

    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:.0f} MB"


def process(*command: object) -> Cost:
    """Run a command, and measure it."""
    done = subprocess.run([sys.executable, "-Sc", _LAUNCHER, *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
    return Cost(*json.loads(done.stdout.splitlines()[-1]))


def typical(costs: list[Cost]) -> Cost:
    """The median time and the highest memory."""
    return Cost(statistics.median(cost.seconds for cost in costs), max(cost.megabytes for cost in costs))


def seconds(work: Callable[[], object]) -> float:
    """How long a call takes."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_turns(*timers: Callable[[], float], rounds: int = 5) -> list[float]:
    """The median of some rounds for each, so that a machine's slow minute falls on all sides."""
    measured = [[timer() for timer in timers] for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*measured, strict=True)]


@contextmanager
def peer_process() -> Iterator[Callable[..., float]]:
    """A process for a peer, without our settings of OpenMP and of the allocator. Gives a way to call a timer in it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as peer:
        with patch.dict(os.environ, USUAL_OPENMP):
            peer.submit(int).result()  # The first call starts it.
        yield lambda timer, *arguments: peer.submit(timer, *arguments).result()


def t5_small() -> Path:
    """The folder of t5-small, which is downloaded if need be."""
    return locate("google-t5/t5-small")


def resident(folder: Path) -> "ResidentBase":
    """A base as training takes it."""
    from pipelines.training.models import ResidentBase
    from registry.weights.ingest.draft import draft_base
    from registry.weights.merge.resident import Resident

    return ResidentBase(draft_base(folder), Resident())


def advisories(count: int) -> list[dict[str, str]]:
    """Real texts, with the spread of lengths that real texts have."""
    from registry.data.reader import Reader
    from registry.data.settings import Data
    from registry.data.sources import Source

    return [row.fields for row in islice(Reader(Source(Data(builtin="cve")), ["label"], labels=LABELS).rows(), count)]


class Nudged(Tensor):
    """A tensor plus noise, which stands for a finetune."""

    def __init__(self, inner: Tensor, noise: Array) -> None:
        self.dtype = inner.dtype
        self.shape = inner.shape
        self.inner = inner
        self.noise = noise

    def chunk(self, index: int, slot: str = "read") -> Array:
        chunk = self.inner.chunk(index, slot)
        return np.asarray(chunk + self.noise[: len(chunk)])


def dense_finetune(base: Path, folder: Path, seed: int) -> Path:
    """Write a stand-in for a full finetune."""
    noise = np.random.default_rng(seed).standard_normal(CHUNK, np.float32) * np.float32(1e-3)
    folder.mkdir()
    for name in load_files(base):
        shutil.copyfile(base / name, folder / name)
    write_tensors(folder / "model.safetensors", {name: Nudged(t, noise) for name, t in load_tensors(base).items()})
    return folder


def load_t5() -> Any:
    """A freshly loaded t5-small."""
    from transformers import T5ForConditionalGeneration

    return T5ForConditionalGeneration.from_pretrained(t5_small())


def lora_finetunes(folders: list[Path]) -> list[Path]:
    """Write a random LoRA adapter of t5-small into each folder."""
    import peft
    import torch

    model = peft.get_peft_model(load_t5(), peft.LoraConfig(r=8, lora_alpha=32, task_type="SEQ_2_SEQ_LM"))
    for seed, folder in enumerate(folders):
        torch.manual_seed(seed)
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.data.normal_(std=0.01)
        model.save_pretrained(folder)
    return folders


def mergekit() -> Path:
    """mergekit's command. It has its own environment, since it pins other releases of our libraries."""
    programs = HOME / "mergekit" / "bin"
    command = programs / "mergekit-yaml"
    if not command.exists():
        subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
        subprocess.run([programs / "pip", "install", "-q", "torch==2.13.0", "mergekit==0.1.5"], check=True)
    return command


def shared(folder: Path, runs: Mapping[str, Callable[[], dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """Each run's result, from its file if it has one. One that another process holds is waited for last."""
    folder.mkdir(parents=True, exist_ok=True)
    for patience in (0, -1):
        for name, run in runs.items():
            with suppress(Timeout), FileLock(folder / f"{name}.lock", patience):
                if not (folder / f"{name}.json").exists():
                    write_json(folder / f"{name}.json", run())
    return {name: read_json(folder / f"{name}.json") for name in runs}


def cve_rows() -> list[dict[str, str]]:
    """Every advisory that names one weakness, each text once, at random."""
    from registry.data.sampling import sampled
    from registry.data.sources import cve_feed

    rows = (row for _, row in cve_feed())
    return sampled(row | {"date": row["date"][:10]} for row in rows if row["label"].startswith("CWE-"))


def corpus_path(name: str) -> str | None:
    """The path of a corpus that does not come with an extra, from a variable such as `TVEC_BENCH_ARXIV`."""
    return os.environ.get(f"TVEC_BENCH_{name.upper()}")


def corpus_rows(name: str) -> list[dict[str, str]]:
    """The rows of such a corpus, each text once, at random."""
    from registry.data.sampling import sampled
    from registry.data.tables.read import read_table

    if not (path := corpus_path(name)):
        raise SystemExit(f"Set TVEC_BENCH_{name.upper()} to the path of that corpus.")
    return sampled(record.cells for record in read_table(Path(path), ["text"]))
