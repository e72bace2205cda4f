"""What a Ray task does: fetch its inputs, call the stage's own function, and deliver the result."""

import shutil
import tarfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock
from safetensors.numpy import save_file

from pipelines.cluster.transfer import deliver, finished, store_at
from pipelines.data.samples import Sample
from pipelines.scoring.scorer import FloatTypes, Scorer, Trial
from pipelines.training.jobs import STATE, Job
from registry.errors import StoreError
from registry.store.files import cache_folder, new_folder, scratch_file, write_all
from registry.store.objects import Store
from registry.values.manifest import TaskSpec
from registry.values.plan import Plan
from registry.weights.ingest.draft import Drafts
from registry.weights.merge.export import write_base
from registry.weights.reader import ObjectReader

COUNTS = "counts.safetensors"


def finetune(address: str, base_id: str, job: Job, splits: Mapping[str, bytes], git_commit: str | None) -> None:
    """Do one finetune, unless another worker has. Its checkpoints go to the store, for a retry on any node."""
    from pipelines.training import launch
    from pipelines.training.models import ResidentBase

    store = _objects(address).store
    key = f"checkpoints/{job.key}"
    if finished(store, job.key):
        return
    with TemporaryDirectory() as name:
        folder = Path(name)
        write_all(folder / "splits", {f"{period}/train.jsonl": rows for period, rows in splits.items()})
        work = folder / "work"
        work.mkdir()
        if store.size(key) is not None:
            store.give(key, folder / "checkpoint.tar")
            shutil.unpack_archive(folder / "checkpoint.tar", work, filter="data")
        scorer = _scorer(address)
        base = ResidentBase(scorer.objects.base_in(_base_folder(address, base_id)), scorer.unloaded())
        parent = _objects(address).open(job.parent) if job.parent else None
        with _uploading_checkpoints(work, store, key):
            launch.run(job, base, folder / "splits", work, git_commit, parent=parent)
        deliver(store, job.key, work / "result")
        store.delete(key)


@contextmanager
def _uploading_checkpoints(work: Path, store: Store, key: str) -> Iterator[None]:
    done = threading.Event()

    def watch() -> None:
        sent = None
        while not done.wait(0.5):
            with suppress(OSError, StoreError), scratch_file(store.scratch) as archive:
                if (saved := (work / STATE).stat().st_mtime_ns) != sent:
                    with tarfile.open(archive, "w") as file:
                        for path in filter(Path.exists, (work / STATE, work / "result")):
                            file.add(path, path.name)
                    store.take(key, archive)
                    sent = saved

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def measure(address: str, plan: Plan, spec: TaskSpec, sample: Sample, types: FloatTypes) -> None:
    """Score one plan on one sample."""
    objects = _objects(address)
    with _node_lock():
        objects.prefetch([plan.base])
    trial = Trial(plan, spec, sample, types)
    with TemporaryDirectory() as folder:
        save_file(_scorer(address).measure(trial), Path(folder) / COUNTS)
        deliver(objects.store, trial.key, Path(folder))


@lru_cache(maxsize=1)
def _objects(address: str) -> ObjectReader:
    return ObjectReader(store_at(address))


@lru_cache(maxsize=1)
def _scorer(address: str) -> Scorer:
    """The worker's scorer, which keeps its base on the device from one task to the next."""
    return Scorer(Drafts(_objects(address)), cache_folder() / "scores")


def _base_folder(address: str, base_id: str) -> Path:
    folder = cache_folder() / "bases" / base_id
    with _node_lock():
        if not folder.exists():
            with new_folder(folder, ".tvec-base") as temporary:
                write_base(_objects(address).open(base_id), temporary)
    return folder


def _node_lock() -> FileLock:
    """The lock that lets only the first of a node's workers fetch the base."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    return FileLock(cache_folder() / "base.lock")
