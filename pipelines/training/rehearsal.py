"""Go once through all that follows a finetune, so that a base which cannot work fails in the first seconds."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from pipelines.project.params import FloatName
from pipelines.project.precision import STORED_TYPES, autocast, of_frozen_weights
from pipelines.training.devices import keeping_random_state
from pipelines.training.jobs import Job
from pipelines.training.learner import Learner
from pipelines.training.models import ResidentBase
from pipelines.training.saving import save_result
from registry.errors import InputError, RegistryError, RegistryWarning, explaining_a_full_disk, gist
from registry.tasks.base import Row
from registry.tasks.live import LiveModel
from registry.tasks.model import TaskModel
from registry.values.documents import digest
from registry.weights.device import free_unused_memory
from registry.weights.ingest.draft import draft_vector
from registry.weights.merge.layout import Merge, Part

_rehearsed: set[str] = set()


def rehearse(job: Job, base: ResidentBase, precision: FloatName, rows: Sequence[Row]) -> None:
    """Take gradients, save, read the result as a vector, build its model around the same base, and score that."""
    key = digest([job.base, job.spec.kind, job.training.method, job.training.lora.model_dump(), precision])
    if key in _rehearsed or job.training.processes > 1:
        return
    device = base.resident.device
    doing = partial(_doing, job, precision)
    with keeping_random_state(device), TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", RegistryWarning)
        learner = Learner(base, job.training, job.spec, precision)
        with doing("trained"):
            if examples := learner.model.kind.examples(learner.model, rows):
                learner.passes([min(examples, key=lambda example: example.length)])
            learner.passes.close()
        with doing("saved and read back"):
            save_result(learner, Path(folder), job.base["model"], job.base["revision"])
            del learner
            free_unused_memory(device)
            weights = STORED_TYPES[of_frozen_weights(precision, base.draft.manifest, base.resident)]
            merge = Merge([Part(draft_vector(Path(folder), base.draft, job.spec))], weights)
            model = LiveModel(device, base.resident).switch_to([merge])
        with doing("used to predict"), autocast(precision, device):
            TaskModel(model.runner, model.spec.model_copy(update={"target_tokens": 2})).measure(rows)
    del model
    free_unused_memory(device)
    _rehearsed.add(key)


@contextmanager
def _doing(job: Job, precision: FloatName, what: str) -> Iterator[None]:
    try:
        with explaining_a_full_disk():
            yield
    except (RegistryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Each architecture fails in its own way.
        remedy = "Set `training.precision` to `fp32`, or choose" if precision != "fp32" else "Choose"
        raise InputError(
            f"The base {job.base['model']} cannot be {what} for {job.spec.kind}, so nothing was trained: "
            f"{type(error).__name__}: {gist(error).rstrip('.')}. {remedy} another base."
        ) from error
