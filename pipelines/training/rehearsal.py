"""Go once through all that follows a finetune, so that a base which cannot work fails in the first seconds."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from pipelines.training.jobs import Job
from pipelines.training.learner import Learner
from pipelines.training.precision import uses_bf16
from registry.errors import InputError, RegistryError, RegistryWarning, explaining_a_full_disk, gist
from registry.tasks.base import Row
from registry.tasks.model import TaskModel
from registry.values.documents import digest
from registry.weights.ingest.draft import draft_base, draft_vector
from registry.weights.merge.layout import Merge, Part
from registry.weights.merge.load import load

_LOADED_BYTES = 2 << 30
"""A larger model is laid out, but not loaded a second time."""
_rehearsed: set[str] = set()


def rehearse(job: Job, learner: Learner, base: Path, rows: Sequence[Row]) -> None:
    """Take gradients, save, read the result as a vector, build its model, and score that. The learner is unchanged."""
    key = digest([job.base, job.spec.kind, job.training.method, job.training.lora.model_dump(), job.training.precision])
    if key in _rehearsed or learner.devices.count > 1:
        return
    with torch.random.fork_rng(), TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", RegistryWarning)
        model = learner.model
        precision = learner.devices.accelerator.autocast()
        with _doing("trained", job), learner.devices.accelerator.autocast():
            if examples := model.kind.examples(model, rows)[:2]:
                model.kind.losses(model, examples).sum().backward()
            learner.runner.model.zero_grad()
        with _doing("saved and read back", job):
            learner.save(Path(folder), job.base["model"], job.base["revision"])
            merge = Merge([Part(draft_vector(Path(folder), draft_base(base), job.spec))], "F32")
            if sum(tensor.nbytes for tensor in merge.tensors.values()) < _LOADED_BYTES:
                model = TaskModel.of(load(merge, torch.device("cpu")), learner.runner.tokenizer, job.spec)
                precision = nullcontext()
        with _doing("used to predict", job), precision:
            model.runner.model.eval()
            TaskModel(model.runner, model.spec.model_copy(update={"target_tokens": 2})).measure(rows)
    _rehearsed.add(key)


@contextmanager
def _doing(what: str, job: Job) -> Iterator[None]:
    try:
        with explaining_a_full_disk():
            yield
    except (RegistryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Each architecture fails in its own way.
        remedy = "Set `training.precision` to `fp32`, or choose" if uses_bf16(job.training.precision) else "Choose"
        raise InputError(
            f"The base {job.base['model']} cannot be {what} for {job.spec.kind}, so nothing was trained: "
            f"{type(error).__name__}: {gist(error).rstrip('.')}. {remedy} another base."
        ) from error
