"""A chat model that writes titles for arXiv's abstracts: two years are trained, and the year between is asked for.

`TVEC_BENCH_ARXIV` is the path of that corpus. The engine's part needs `llama-server`, and in `TVEC_BENCH_LLAMA_CPP`
the folder with llama.cpp's converters. What is trained is kept under `.tvec/bench/chat`.
"""

import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

from openai import OpenAI

import pipelines
from benchmarks.harness import HOME, corpus_rows, shared
from benchmarks.servers import free_port, running
from registry import Registry, RegistryWarning
from registry.values.display import table
from registry.weights.ingest.checkpoint import locate

FOLDER = HOME / "chat"
BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIRST = 2014
HIDDEN = 2016
LAST = 2018
_TRAINED_ROWS = 200
_SCORED_ROWS = 60
_MOST_CHARACTERS = 550
_ROUNDS = 9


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


def engine(work: Path) -> Iterator[str]:
    """The series of `chat` through OpenAI's client: on our server, through `--engine`, and on llama-server alone."""
    registry = Registry(FOLDER / "mlruns")
    converters = Path(os.environ["TVEC_BENCH_LLAMA_CPP"])

    def convert(script: str, *arguments: object, out: Path) -> str:
        command = [sys.executable, converters / script, *arguments, "--outtype", "f32", "--outfile", out]
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
        return str(out)

    base = convert("convert_hf_to_gguf.py", locate(BASE), out=work / "base.gguf")
    adapters = [
        convert("convert_lora_to_gguf.py", folder, "--base", locate(BASE), out=folder.with_suffix(".gguf"))
        for folder in registry.export("titles", work, adapter=True).values()
    ]
    with ExitStack() as servers:

        def start(*command: object) -> str:
            port = free_port()
            url = f"http://127.0.0.1:{port}"
            command = (*command, "--host", "127.0.0.1", "--port", port)
            servers.enter_context(running(command, work / f"{port}.log", f"{url}/health"))
            return url

        llama = start("llama-server", "--offline", "-m", base, "--lora", ",".join(adapters))
        serve = ("tvec", "serve", "titles", "--registry", FOLDER / "mlruns")
        urls = (start(*serve), start(*serve, "--engine", llama), llama)
        own, forwarded, alone = (OpenAI(base_url=f"{url}/v1", api_key="none") for url in urls)
        yield from _agreement(own, forwarded)
        scales = {"lora": [{"id": number, "scale": 0.5} for number in (0, 1)], "cache_prompt": False}
        sides = {"through --engine": (forwarded, {}), "llama-server alone": (alone, scales), "our server": (own, {})}
        timings = [[_timed(*side) for side in sides.values()] for _ in range(_ROUNDS)]
        for name, own_timings in zip(sides, zip(*timings, strict=True), strict=True):
            first, rate = map(statistics.median, zip(*own_timings, strict=True))
            yield f"{name}: the first token after {1000 * first:.0f} ms, then {rate:.1f} tokens a second"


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


def _agreement(own: OpenAI, forwarded: OpenAI) -> Iterator[str]:
    """Each request for the hidden year comes straight after one for another year."""
    worst = 0.0
    for row in _rows(HIDDEN)[:3]:
        options: dict[str, Any] = {"messages": row["messages"][:1], "temperature": 0, "logprobs": True}
        for year in (FIRST, HIDDEN):
            ours, theirs = (
                client.chat.completions.create(model=f"titles@{year}", max_tokens=40, **options).choices[0]
                for client in (own, forwarded)
            )
            pairs = zip(ours.logprobs.content, theirs.logprobs.content, strict=False)
            worst = max(worst, *(abs(one.logprob - other.logprob) for one, other in pairs))
        yield f"ours: {ours.message.content!r}; llama.cpp: {theirs.message.content!r}"
    yield f"A token's log-probability differs by at most {worst:.4f}."


def _timed(client: OpenAI, extra: dict[str, Any]) -> tuple[float, float]:
    """The seconds until the first token, and the tokens a second from then on."""
    messages = _rows(HIDDEN)[0]["messages"][:1]
    start = time.perf_counter()
    stream = client.chat.completions.create(
        model=f"titles@{HIDDEN}", messages=messages, temperature=0, max_tokens=40, stream=True, extra_body=extra
    )
    times = [time.perf_counter() for chunk in stream if chunk.choices and chunk.choices[0].delta.content]
    return times[0] - start, (len(times) - 1) / (times[-1] - times[0])
