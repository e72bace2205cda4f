"""The answer to a query: a plan, and everything that can be made from it."""

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from registry.errors import WeightsError, warn
from registry.files import StrPath, new_folder
from registry.manifest import TaskSpec
from registry.plan import Plan
from registry.weights import export
from registry.weights.export_adapter import write_adapter
from registry.weights.merge import Merge, Part
from registry.weights.shelf import Objects

EXPORT_MARKER = ".tvec-export"


class Resolved:
    """Nothing is read until it is needed."""

    def __init__(self, plan: Plan, shelf: Objects) -> None:
        self.plan = plan
        self._shelf = shelf

    def __repr__(self) -> str:
        return f"<Resolved {self.plan.task}, {self.plan.period}: {self.plan.method}, {self.plan.formula}>"

    @cached_property
    def model(self) -> Any:
        """A transformers model on the CPU, in evaluation mode."""
        from registry.tasks.loading import load_model

        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            export.write_model(self._merge, Path(folder))
            return load_model(Path(folder))

    @cached_property
    def tokenizer(self) -> Any:
        from registry.tasks.loading import load_tokenizer

        with TemporaryDirectory() as folder:
            export.write_files(self._merge.lead.model, Path(folder))
            return load_tokenizer(Path(folder))

    @property
    def task(self) -> TaskSpec | None:
        """The kind, prompt and labels that `predict` uses."""
        return self._merge.lead.manifest.task

    def predict(self, texts: str | Iterable[str]) -> list[str]:
        """A label, summary or continuation for each text, as the task was trained."""
        from registry.tasks.loading import predict
        from registry.tasks.runner import Runner

        return predict(Runner(self.model, self.tokenizer), self.task, texts)

    def save(self, folder: StrPath, *, shard_bytes: int = export.SHARD_BYTES) -> Path:
        """Write an ordinary Hugging Face folder."""
        with self._exporting(folder) as temporary:
            export.write_model(self._merge, temporary, shard_bytes)
        return Path(folder)

    def save_adapter(self, folder: StrPath, *, max_rank: int | None = None) -> Path:
        """Write the sum as one PEFT adapter. It is exact unless `max_rank` truncates it."""
        with self._exporting(folder) as temporary:
            rank, error = write_adapter(self._merge, temporary, max_rank)
        print(f"The adapter has rank {rank}.", file=sys.stderr)
        if error:
            warn(f"Truncation to rank {rank} leaves a relative error of {error:.3g} in the update (Frobenius norm).")
        return Path(folder)

    def save_delta(self, file: StrPath) -> Path:
        """Write `θ − θ_base` for each tensor that changes, as one safetensors file."""
        export.write_delta(self._merge, Path(file).expanduser(), json.dumps(self.plan.to_dict()))
        return Path(file)

    def apply(self, model: Any) -> Any:
        """Turn a loaded model of this architecture into this model, in place, and return it."""
        from registry.weights.switch import switch

        switch(model, self._merge)
        return model

    @cached_property
    def _merge(self) -> Merge:
        return merge_of(self.plan, self._shelf)

    @contextmanager
    def _exporting(self, folder: StrPath) -> Iterator[Path]:
        with new_folder(Path(folder).expanduser(), EXPORT_MARKER) as temporary:
            yield temporary
            (temporary / "plan.json").write_text(json.dumps(self.plan.to_dict(), indent=2) + "\n")
            if self.task:
                (temporary / "task.json").write_text(self.task.model_dump_json(indent=2) + "\n")


def merge_of(plan: Plan, shelf: Objects) -> Merge:
    shelf.prefetch({plan.base, *(term.vector for term in plan.terms)})
    parts = []
    for term in plan.terms:
        model, label = shelf.open(term.vector), f"{term.task}@{term.period}"
        if model.manifest.base != plan.base:
            raise WeightsError(
                f"The vector {label} is not of the plan's base, {plan.base[:12]}. Resolve the query again."
            )
        only = None if term.only is None else frozenset(term.only)
        parts.append(Part(model, term.weight, term.task == plan.task, only, label))
    return Merge(parts)
