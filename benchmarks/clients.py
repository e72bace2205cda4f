"""Sixteen clients of the OpenAI route, each with its own month, beside `generate` on one stock model."""

import asyncio
import json
import sys
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.harness import advisories, in_turns, peer_process, seconds
from benchmarks.servers import free_port, running
from registry import Registry
from registry.weights.ingest.checkpoint import locate

CLIENTS = 16
_NEW_TOKENS = 64
_MONTHS = [f"{2020 + number // 12}-{number % 12 + 1:02}" for number in range(CLIENTS)]


def clients(work: Path) -> Iterator[str]:
    """SmolLM2-135M, on the starts of security advisories: as it is served on a CPU, and in its own type."""
    prompts = [" ".join(row["text"].split()[:24]) for row in advisories(CLIENTS)]
    base = locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    for dtype in ("float32", "bfloat16"):
        yield f"{dtype}: {beside_generate(base, prompts, work, dtype)}"


def beside_generate(base: Path, prompts: Sequence[str], work: Path, dtype: str | None = None) -> str:
    """Tokens a second, prompts included, when each client streams 64 tokens. No answer ends early, on either side."""
    if not (work / "mlruns").exists():
        _add_months(base, work)
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "pipelines", "serve", "lm", "--registry", work / "mlruns", "--port", port]
    end = json.loads((base / "config.json").read_text())["eos_token_id"]
    shared = {"temperature": 0, "max_tokens": _NEW_TOKENS, "logit_bias": {end: -100}, "stream": True}
    bodies = [{"model": f"lm@{month}", "prompt": text} | shared for month, text in zip(_MONTHS, prompts, strict=True)]
    with (
        running([*command, *(["--dtype", dtype] if dtype else [])], work / "log", f"{url}/ping"),
        peer_process() as peer,
    ):
        together = _answers(url, bodies)
        peer(_generate_seconds, base, prompts, dtype)
        timers = (
            partial(seconds, partial(_answers, url, bodies)),
            partial(peer, _generate_seconds, base, prompts, dtype),
        )
        ours, theirs = in_turns(*timers, rounds=3)
        same = sum([answer] == _answers(url, [body]) for answer, body in zip(together, bodies, strict=True))
    tokens = CLIENTS * _NEW_TOKENS
    return (
        f"{tokens / ours:.0f} tokens/s against generate's {tokens / theirs:.0f}; {theirs / ours:.2f} times; "
        f"{same} of {CLIENTS} answers are what each client gets alone"
    )


def _add_months(base: Path, work: Path) -> None:
    """Random adapters of a new chat series' shape."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base, use_kernels=False), config)
    for seed, month in enumerate(_MONTHS):
        torch.manual_seed(seed)
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            parameter.data.normal_(std=0.02)
        model.save_pretrained(work / f"run-{month}")
    Registry(work / "mlruns").add(work / "run-{period}", task="lm", base=base)


def _answers(url: str, bodies: Sequence[dict[str, Any]]) -> list[str]:
    async def answer(session: aiohttp.ClientSession, body: dict[str, Any]) -> str:
        async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as reply:
            choices = [
                json.loads(line[6:])["choices"][0] async for line in reply.content if line.startswith(b"data: {")
            ]
        if choices[-1]["finish_reason"] != "length":
            raise RuntimeError("An answer ended early.")
        return "".join(choice["text"] for choice in choices)

    async def together() -> list[str]:
        async with aiohttp.ClientSession() as session:
            return await asyncio.gather(*(answer(session, body) for body in bodies))

    return asyncio.run(together())


@cache
def _stock(base: Path, dtype: str | None) -> tuple[Any, Any]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from registry.weights.device import best_device

    torch.backends.cuda.enable_cudnn_sdp(False)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype or "auto", use_kernels=False)
    return model.to(best_device()), AutoTokenizer.from_pretrained(base, padding_side="left")


def _generate_seconds(base: Path, prompts: Sequence[str], dtype: str | None) -> float:
    model, tokenizer = _stock(base, dtype)

    def generate() -> None:
        batch = tokenizer(list(prompts), padding=True, return_tensors="pt", return_token_type_ids=False)
        options = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS, "do_sample": False}
        tokenizer.batch_decode(model.generate(**batch.to(model.device), **options))

    return seconds(generate)
