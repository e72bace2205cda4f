"""A saved model as MLflow deploys it: its signature, input example and requirements, and its loader."""

import json
import platform
from importlib.metadata import distribution, version
from pathlib import Path
from typing import Any

from registry.errors import InputError
from registry.store.files import read_json, write_all
from registry.tasks import kind
from registry.tasks.labelled import Labelled
from registry.tasks.model import TaskModel
from registry.values.manifest import TaskSpec

_PINNED = ("mlflow", "numpy", "pandas", "torch", "transformers")
_EXAMPLE = ["The text to answer."]
_CHAT_EXAMPLE = [{"messages": [{"role": "user", "content": "Hello"}]}]


def write_description(folder: Path, spec: TaskSpec | None) -> None:
    """Write the files that describe the model in `folder/model`. Without its task, it gets no signature."""
    flavor = {
        "loader_module": __name__,
        "data": "model",
        "python_version": platform.python_version(),
        "env": {"conda": "conda.yaml", "virtualenv": "python_env.yaml"},
        "config": {"device": None, "dtype": None},  # MLflow passes on only the keys that are declared.
    }
    requirements = [_own_requirement(), *(f"{name}=={version(name).partition('+')[0]}" for name in _PINNED)]
    python = platform.python_version()
    files: dict[str, Any] = {
        "MLmodel": {"flavors": {"python_function": flavor}, "mlflow_version": version("mlflow")},
        "python_env.yaml": {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]},
        "conda.yaml": {"channels": ["conda-forge"], "dependencies": [f"python={python}", "pip", {"pip": requirements}]},
    }
    if spec:
        example = _CHAT_EXAMPLE if kind(spec.kind).converses else _EXAMPLE
        files |= {"input_example.json": example, "serving_input_example.json": {"inputs": example}}
        paths = {"artifact_path": "input_example.json", "serving_input_path": "serving_input_example.json"}
        files["MLmodel"] |= {"signature": _signature(spec), "saved_input_example_info": paths | {"type": "json_object"}}
    write_all(folder, {name: json.dumps(content, indent=2).encode() for name, content in files.items()})
    (folder / "requirements.txt").write_text("\n".join(requirements) + "\n")


def _signature(spec: TaskSpec) -> dict[str, Any]:
    """A named input would refuse a list of texts. A conversation has too many forms for a schema."""
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, DataType, ParamSchema, ParamSpec, Schema
    from mlflow.types.schema import Array

    task_kind = kind(spec.kind)
    answer = DataType.double if task_kind.problem_type == "regression" else DataType.string
    signature = ModelSignature(
        None if task_kind.converses else Schema([ColSpec(DataType.string)]),
        Schema([ColSpec(Array(answer) if task_kind.answers_with_lists else answer)]),
        ParamSchema([ParamSpec("probabilities", "boolean", False)]) if isinstance(task_kind, Labelled) else None,
    )
    return dict(signature.to_dict())


def _own_requirement() -> str:
    """This package, from where it was installed: an index may have another of its name."""
    installed = distribution("time-vectors")
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    if vcs := origin.get("vcs_info"):
        return f"time-vectors @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    return f"time-vectors @ {origin['url']}" if origin else f"time-vectors=={installed.version}"


class _PyFunc:
    def __init__(self, folder: Path, device: str | None = None, dtype: str | None = None) -> None:
        from registry.tasks.loading import load_model, load_tokenizer
        from registry.weights.device import device_named

        spec = TaskSpec(**read_json(folder / "task.json")) if (folder / "task.json").is_file() else None
        self.parts = load_model(folder, dtype=dtype or "auto").to(device_named(device)), load_tokenizer(folder), spec

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> list[Any]:
        """An answer for each text, or with the parameter `probabilities`, each label's probability."""
        model = TaskModel.of(*self.parts)
        if not model.kind.converses and hasattr(model_input, "columns"):
            if (name := model_input.columns[0]) not in ("text", 0):
                raise InputError(f"MLflow passes on only a table's first column, which is {name!r}. Put `text` first.")
            cells = model_input[name].tolist()
            # MLflow reads {"text": [...]} as one row.
            model_input = cells[0] if len(cells) == 1 else cells
        return model.predict_proba(model_input) if (params or {}).get("probabilities") else model.predict(model_input)


def _load_pyfunc(path: str, model_config: dict[str, str] | None = None) -> _PyFunc:
    return _PyFunc(Path(path), **(model_config or {}))
