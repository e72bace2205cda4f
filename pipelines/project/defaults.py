"""What a new task starts with. `tvec init` writes these settings, and `pipelines.train` uses them."""

from typing import Any

GENERATOR, ENCODER = "google-t5/t5-small", "sentence-transformers/all-MiniLM-L6-v2"
MAX_ROWS = {"train": 2000, "validation": 200, "test": 400}
NAMES = {"lm": "lm", "classification": "classify", "summarization": "summarize"}


def default_base(kind: str) -> str:
    """A small model that suits a kind of task."""
    return ENCODER if kind == "classification" else GENERATOR


def new_task(kind: str, encoder: bool) -> dict[str, Any]:
    """The keys of a task in `params.yaml`. An encoder's training settings are its own defaults."""
    steps = {} if encoder else {"epochs": 1, "batch_size": 8, "accumulation": 1, "learning_rate": 0.001}
    return {
        "kind": kind,
        "prompt": "summarize: " if kind == "summarization" else "",
        "input_tokens": 128,
        "target_tokens": 64,
        "promote": "baseline",
        "data": {"max_rows": dict(MAX_ROWS)},
        "training": {"start": "previous", "method": "lora", **steps},
        **({"label_case": "own"} if kind == "classification" else {}),
    }
