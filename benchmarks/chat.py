"""A chat model that writes titles for arXiv's abstracts: two years are trained, and the year between is asked for.

`TVEC_BENCH_ARXIV` is the path of that corpus. What is trained is kept under `.tvec/bench/chat`.
"""

import warnings
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import pipelines
from benchmarks.harness import HOME, corpus_rows, shared
from registry import Registry, RegistryWarning
from registry.values.display import table

FOLDER = HOME / "chat"
BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIRST = 2014
HIDDEN = 2016
LAST = 2018
_TRAINED_ROWS = 200
_SCORED_ROWS = 60
_MOST_CHARACTERS = 550


def chat(work: Path) -> Iterator[str]:
    """Perplexity and ROUGE-L on the year between."""
    registry = Registry(FOLDER / "mlruns")
    with warnings.catch_warnings(action="ignore", category=RegistryWarning):
        rows = [row for year in (FIRST, LAST) for row in _rows(year)[:_TRAINED_ROWS]]
        pipelines.train(rows, task="titles", base=BASE, registry=registry)
        models = {
            "the base": registry.resolve("titles", HIDDEN, method="scale", coefficients=[0]).to(dtype="float32"),
            "the nearest vector": registry.resolve("titles", HIDDEN, method="nearest"),
            "resolved": registry.resolve("titles", HIDDEN),
        }
        results = shared(FOLDER, {name: partial(_scored, model) for name, model in models.items()})
    yield from table(
        ["model", "perplexity", "ROUGE-L"], [(name, *r.values()) for name, r in results.items()]
    ).splitlines()


@cache
def _rows(year: int) -> list[dict[str, Any]]:
    """A year's short abstracts, at random, as conversations."""
    rows = (row for row in corpus_rows("arxiv") if row["date"].startswith(str(year)))
    return [
        {
            "date": row["date"],
            "messages": [
                {"role": "user", "content": f"Write a title for this abstract: {row['text']}"},
                {"role": "assistant", "content": row["summary"]},
            ],
        }
        for row in rows
        if len(row["text"]) <= _MOST_CHARACTERS
    ]


def _scored(model: Any) -> dict[str, Any]:
    score = model.score(_rows(HIDDEN)[:_SCORED_ROWS], rouge=True)
    return {"perplexity": "{:.2f} ({:.2f} to {:.2f})".format(score.score, *score.interval), "rouge": str(score.rouge_l)}
