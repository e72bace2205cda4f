"""Load a saved folder with transformers."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from registry.errors import WeightsError
from registry.store.files import read_json
from registry.weights.architecture import LOADING, model_class, quietly
from registry.weights.ingest.checkpoint import has_vocabulary
from registry.weights.merge.export import write_files
from registry.weights.reader import StoredModel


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


def tokenizer_of(model: StoredModel) -> Any:
    """The tokenizer of a base or a vector."""
    with TemporaryDirectory() as folder:
        write_files(model, Path(folder))
        return load_tokenizer(Path(folder))
