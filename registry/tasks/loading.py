"""Load a saved folder with transformers, and predict with it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from registry.errors import InputError, WeightsError
from registry.files import read_json
from registry.manifest import TaskSpec
from registry.tasks import kind
from registry.tasks.runner import Runner
from registry.weights.architecture import model_class, quietly
from registry.weights.checkpoint import has_vocabulary


def load_model(folder: Path, **options: Any) -> Any:
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    if not (cls := model_class(config)):
        raise WeightsError(
            f"transformers has no class {config.get('architectures')}, and a model's own code is never run. "
            "Save the model and load it yourself."
        )
    with quietly():
        return cls.from_pretrained(folder, attn_implementation=None, **options).eval()


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    if not has_vocabulary({path.name: path for path in folder.iterdir()}):
        raise WeightsError("Neither the checkpoint nor its base has a tokenizer. Save one beside it and add it again.")
    with quietly():
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def spec_for(runner: Runner, spec: TaskSpec | None) -> TaskSpec:
    if spec is None and not runner.has_classifier:
        raise InputError(
            "The vector does not say what kind of task it is. Add it again with --kind, and --prompt and --labels."
        )
    return spec or TaskSpec(kind="classification", input_tokens=512)


def predict(runner: Runner, spec: TaskSpec | None, texts: str | Iterable[str]) -> list[str]:
    given = [texts] if isinstance(texts, str) else list(texts)
    for number, text in enumerate(given):
        if not isinstance(text, str):
            raise InputError(f"Text {number} is {text!r:.40}, not a string.")
    spec = spec_for(runner, spec)
    with torch.no_grad(), quietly():
        return kind(spec.kind).predict(runner, spec, given)
