"""What a Ray task does: fetch its inputs, call the stage's own function, and deliver the result."""

from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock
from safetensors.numpy import save_file

from pipelines.cluster.transfer import Parcel, deliver, finished, store_at, unpack
from pipelines.data.samples import Sample
from pipelines.project.params import Precision
from pipelines.scoring.scorer import Scorer, Trial
from pipelines.training.jobs import Job
from registry.files import new_folder
from registry.interface import Drafts, ObjectReader, cache_folder, write_base
from registry.values.documents import parse_json
from registry.values.manifest import Blob, TaskSpec
from registry.values.plan import Plan

COUNTS = "counts.safetensors"


def finetune(address: str, base_id: str, job: Job, splits: Parcel, git_commit: str | None) -> None:
    """Do one finetune, unless another worker has."""
    from pipelines.training import finetune as training

    store = _objects(address).store
    if finished(store, job.key):
        return
    with TemporaryDirectory() as name:
        folder = Path(name)
        unpack(store, splits, folder / "splits")
        base, parent = _base_folder(address, base_id), _objects(address).open(job.parent) if job.parent else None
        training.finetune(job, base, folder / "splits", folder / "work", git_commit, parent=parent)
        deliver(store, job.key, folder / "work" / "result")


def measure(address: str, plan: Plan, spec: TaskSpec, rows: Blob, precision: Precision) -> None:
    """Score one plan on one sample."""
    objects = _objects(address)
    with _node_lock():
        objects.prefetch([plan.base])
    sample = Sample(parse_json(objects.store.small_blob(rows.sha256, rows.size), "A sample", rows.size)["rows"])
    trial = Trial(plan, spec, sample, precision)
    with TemporaryDirectory() as folder:
        save_file({"counts": _scorer(address).measure(trial)}, Path(folder) / COUNTS)
        deliver(objects.store, trial.key, Path(folder))


@lru_cache(maxsize=1)
def _objects(address: str) -> ObjectReader:
    return ObjectReader(store_at(address))


@lru_cache(maxsize=1)
def _scorer(address: str) -> Scorer:
    """A worker keeps its model from one task to the next."""
    return Scorer(Drafts(_objects(address)), cache_folder() / "scores")


def _base_folder(address: str, base_id: str) -> Path:
    folder = cache_folder() / "bases" / base_id
    with _node_lock():
        if not folder.exists():
            with new_folder(folder, ".tvec-base") as temporary:
                write_base(_objects(address).open(base_id), temporary)
    return folder


def _node_lock() -> FileLock:
    """Of a node's workers, only the first fetches the base."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    return FileLock(cache_folder() / "base.lock")
