"""Load a saved folder with transformers, and predict with it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from registry.errors import InputError, WeightsError, gist, some
from registry.files import read_json
from registry.tables.cells import column_key
from registry.tasks import Texts, classification, kind
from registry.tasks.runner import Runner
from registry.values.manifest import TaskSpec
from registry.weights.architecture import model_class, quietly
from registry.weights.ingest.checkpoint import has_vocabulary


def load_model(folder: Path, **options: Any) -> Any:
    """The model in a folder, by the class that its config names."""
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    if not (cls := model_class(config)):
        raise WeightsError(
            f"transformers has no class {config.get('architectures')}, and a model's own code is never run. "
            "Save the model and load it yourself."
        )
    with quietly():
        return cls.from_pretrained(folder, attn_implementation=None, **options).eval()


def load_tokenizer(folder: Path) -> Any:
    """The tokenizer in a folder."""
    import transformers

    settings = read_json(path) if (path := folder / "tokenizer_config.json").is_file() else {}
    own = getattr(transformers, str(settings.get("tokenizer_class")), None)
    reads_bytes = own and not getattr(own, "vocab_files_names", True)
    if not has_vocabulary({path.name: path for path in folder.iterdir()}) and not reads_bytes:
        raise WeightsError("Neither the checkpoint nor its base has a tokenizer. Save one beside it and add it again.")
    with quietly():
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def best_device() -> torch.device:
    """The GPU if there is one, or else the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def device_named(name: object) -> torch.device:
    """The device that a user named, or without a name the best."""
    try:
        device = best_device() if name is None else torch.device(name)  # type: ignore[call-overload]
        torch.empty(0, device=device)
    except (RuntimeError, TypeError, AssertionError) as error:
        raise InputError(f"The device {name!r:.40} cannot be used: {gist(error)}") from None
    return device


def spec_for(runner: Runner, spec: TaskSpec | None) -> TaskSpec:
    """A model's task. One with a classification head needs none recorded."""
    if spec is None and not runner.has_classifier:
        raise InputError(
            "The vector does not say what kind of task it is. Add it again with --kind, and --prompt and --labels."
        )
    return spec or TaskSpec(kind="classification", input_tokens=512)


def predict(runner: Runner, spec: TaskSpec | None, texts: Texts) -> list[str]:
    """A label, summary or continuation for each text."""
    spec = spec_for(runner, spec)
    with torch.no_grad(), quietly():
        return kind(spec.kind).predict(runner, spec, texts_in(texts))


def predict_proba(runner: Runner, spec: TaskSpec | None, texts: Texts) -> list[dict[str, float]]:
    """Each label's probability, for each text."""
    spec = spec_for(runner, spec)
    if spec.kind != "classification":
        raise InputError(f"Only a classifier has probabilities, and this task's kind is {spec.kind}.")
    labels = classification.labels_of(runner, spec)
    with torch.no_grad(), quietly():
        rows = classification.probabilities(runner, spec, texts_in(texts)).tolist()
    return [dict(zip(labels, row, strict=True)) for row in rows]


def texts_in(given: Texts) -> list[str]:
    """The texts of a string, of a list, or of a table with the column `text` or with one column."""
    source: Any = [given] if isinstance(given, str) else given
    columns = getattr(source, "column_names", None) or getattr(
        source, "columns", source if isinstance(source, Mapping) else None
    )
    if columns is not None:
        named = [name for name in columns if column_key(name) == "text"] or list(columns)
        if len(named) != 1:
            raise InputError(
                f"The table has the columns {some(named, 20)}. Name one of them `text`, or pass that column."
            )
        source = source[named[0]]
    texts = [source] if isinstance(source, str) else [t.get("text", t) if isinstance(t, Mapping) else t for t in source]
    for number, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(f"Text {number} is {text!r:.40}, not a string.")
    return texts
