"""Load a saved folder with transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from registry.errors import InputError, WeightsError, gist
from registry.files import read_json
from registry.weights.architecture import LOADING, model_class, quietly
from registry.weights.ingest.checkpoint import has_vocabulary


def load_model(folder: Path, **options: Any) -> Any:
    """The model in a folder, by the class that its config names."""
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    if not (cls := model_class(config)):
        raise WeightsError(
            f"transformers has no class {config.get('architectures')}, and a model's own code is never run. "
            "Save the model and load it yourself."
        )
    with LOADING, quietly():
        return cls.from_pretrained(folder, attn_implementation=None, use_kernels=False, **options).eval()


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


def fits_in_float32(parameters: int, device: torch.device) -> bool:
    """Whether so many weights leave a GPU room to work. A CPU is taken to have enough."""
    return device.type != "cuda" or 4 * parameters < 0.7 * torch.cuda.get_device_properties(device).total_memory


@contextmanager
def explaining_memory(remedy: str) -> Iterator[None]:
    """Turn a device's running out of memory into an error that names the setting which helps."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InputError(f"The device ran out of memory. {remedy} ({gist(error)})") from None
