"""Splitting data, the cosine matrix, and what a sweep spends outside the model."""

import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import advisories, dense_finetune, lora_finetunes, process, seconds, t5_small
from registry import Registry
from registry.api import backend_of
from registry.weights.ingest.draft import Drafts

_COSINES = """
import sys
from pathlib import Path
from registry.weights import geometry
from registry.weights.ingest import draft
base = draft.draft_base(Path(sys.argv[1]))
vectors = [draft.draft_vector(Path(folder), base, None) for folder in sys.argv[2:]]
assert geometry.cosines(geometry.total(geometry.gram(vectors).values(), len(vectors))).trace() > len(vectors) - 1e-3
"""


def split(work: Path) -> Iterator[str]:
    """Time and memory of `tvec split` on a synthetic CSV."""
    generator = random.Random(0)
    phrases = [" ".join(f"w{generator.randrange(9999)}" for _ in range(8)) for _ in range(10_007)]
    for millions in (1, 5):
        with (work / "data.csv").open("w") as file:
            file.write("date,text,label\n")
            for n in range(millions * 10**6):
                date = f"{2010 + n % 11}-{1 + n % 12:02}-{1 + n % 23:02}"
                file.write(f"{date},{n} {phrases[n % 10_007]} {phrases[n % 997]},{n % 3}\n")
        yield f"{millions} million rows: {process('tvec', 'split', work / 'data.csv', '--out', work / 'splits')}"


def cosine(work: Path) -> Iterator[str]:
    """The cosine matrix of 58 dense vectors.

    As the evaluation stage does it: from the checkpoints, each hashed first.
    """
    runs = [dense_finetune(t5_small(), work / str(seed), seed) for seed in range(58)]
    yield f"58 dense t5-small vectors: {process(sys.executable, '-c', _COSINES, t5_small(), *runs)}"


def sweep(work: Path) -> Iterator[str]:
    """Five points of an interpolation, each on 160 texts, with the model already loaded."""
    from benchmarks.learning import SPEC

    folders = {
        "LoRA": lora_finetunes([work / f"lora-{seed}" for seed in range(2)]),
        "dense": [dense_finetune(t5_small(), work / f"dense-{seed}", seed) for seed in range(2)],
    }
    for name, runs in folders.items():
        registry = Registry(work / name)
        for year, run in zip((2014, 2020), runs, strict=True):
            registry.add(run, task="news", period=year, base=t5_small(), labels=SPEC.labels)
        yield f"{name}: {_outside_forward(registry, work / 'scores'):.1%} of the time outside forward passes"


def _outside_forward(registry: Registry, cache: Path) -> float:
    from benchmarks.learning import SPEC
    from pipelines.data.samples import Sample
    from pipelines.scoring.scorer import FloatTypes, Scorer, Trial

    scorer = Scorer(Drafts(backend_of(registry).objects), cache)
    sample = Sample(advisories(160))
    marks = []
    first, *plans = (registry.resolve("news", year).plan for year in range(2014, 2020))
    with scorer.model(first, FloatTypes()) as loaded:
        model = loaded.runner.model
    model.register_forward_pre_hook(lambda *_: marks.append(-time.perf_counter()))
    model.register_forward_hook(lambda *_: marks.append(time.perf_counter()))
    whole = seconds(lambda: scorer.counts([Trial(plan, SPEC, sample, FloatTypes()) for plan in plans]))
    return 1 - sum(marks) / whole


def stages(work: Path) -> Iterator[str]:
    """`dvc repro` on 60 months of a tiny model, so that nearly all of the time is start-up."""
    from transformers import AutoTokenizer, T5Config, T5ForConditionalGeneration

    from pipelines.project.scaffold import write_project
    from pipelines.project.yaml_files import to_yaml
    from registry.tables.write import write_table

    config = T5Config(d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0)
    for part in (T5ForConditionalGeneration(config), AutoTokenizer.from_pretrained(t5_small())):
        part.save_pretrained(work / "base")
    months = [f"{year}-{month:02}" for year in range(2012, 2017) for month in range(1, 13)]
    write_table(work / "data.csv", [{"date": m, "text": f"Note {n} of {m}."} for m in months for n in range(100)])
    for start in ("previous", "base"):
        fields = {
            "base": str(work / "base"),
            "data": {"path": str(work / "data.csv")},
            "tasks": {"lm": {"periods": months}},
        }
        root = work / f"from-{start}"
        root.mkdir()
        write_project(root, to_yaml(fields | {"training": {"start": start, "max_examples": 8}}))
        cost = process("dvc", "--cd", root, "repro", "train-lm")
        yield f"start: {start}: {cost.seconds / len(months):.1f} s for each period, up to the last finetune"
