"""How long training will take: its multiplications, over the rate at which this machine does them."""

import time
from collections.abc import Sequence
from statistics import mean
from typing import Any

from pipelines.data.split import Summary
from pipelines.project.params import Task
from registry.tasks import kind
from registry.tasks.base import Row

_USUAL_CHARACTERS_PER_TOKEN = 4.5
_OVERHEAD = 1.6
"""Attention, padding and held-out rows, as measured on MiniLM and t5-small."""


def training_seconds(task: Task, config: dict[str, Any], summary: Summary, rows: Sequence[Row]) -> float | None:
    """A rough figure for all of a task's periods. None for a model that transformers cannot build."""
    import torch
    from transformers import AutoConfig, AutoModel

    try:
        with torch.device("meta"):
            model = AutoModel.from_config(AutoConfig.for_model(**config))
    except (ValueError, TypeError):
        return None
    table = model.get_input_embeddings().weight.numel()
    body = model.num_parameters(exclude_embeddings=True) / (2 if config.get("is_encoder_decoder") else 1)

    def tokens(field: str, most: float) -> float:
        return mean(min(len(row.get(field, "")) / _USUAL_CHARACTERS_PER_TOKEN, most) for row in rows)

    if not kind(task.kind).answer:
        read = tokens("text", float("inf"))
        written = read * task.target_tokens / (task.input_tokens + task.target_tokens)
    else:
        written = tokens("summary", task.target_tokens)
        read = task.training.tokens_shown(round(tokens("text", task.input_tokens))) + written
    sizes = (summary.counts[period]["train"] for period in task.periods)
    examples = sum(task.training.epochs_for(size) * size for size in sizes)
    operations = (4 if task.training.method == "lora" else 6) * examples * (read * body + written * table)
    return float(_OVERHEAD * operations / _operations_a_second(task, model.get_input_embeddings().weight.shape[1]))


def announcement(seconds: float) -> str:
    """How long training will take, in words."""
    minutes = max(round(seconds / 60), 1)
    time = f"{minutes / 60:.1f} hours" if minutes > 120 else f"{minutes} minutes" if minutes > 1 else "1 minute"
    return f"Training will take roughly {time} on this machine. A lower `data.max_rows.train` makes it shorter."


def _operations_a_second(task: Task, width: int) -> float:
    """The rate of a product like the model's own, in the type that it will be trained in."""
    import torch

    from pipelines.project.precision import autocast, for_training
    from registry.weights.device import best_device

    device = best_device()
    tokens, width = (512, min(width, 1024)) if device.type == "cpu" else (2048, width)
    inputs = torch.ones(tokens, width, device=device)
    weight = torch.ones(width, width, device=device)
    times = []
    with autocast(for_training(task.training.precision, device), device):
        for _ in range(5):
            start = time.perf_counter()
            float((inputs @ weight)[0, 0])
            times.append(time.perf_counter() - start)
    return 2 * tokens * width**2 / min(times)
