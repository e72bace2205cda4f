"""Do ahead of time, on Ray, what the out-of-date stages would compute.

Results land where the stages look first: finetunes in their work folders, scores in the cache. `dvc repro` then
runs every stage as usual and finds the work done, so DVC alone writes outputs, its lock file and the registry.
"""

import json
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import ray
from safetensors.numpy import load_file
from tqdm import tqdm

from pipelines import experiments
from pipelines.cluster import worker
from pipelines.cluster.transfer import finished, pack, store_at, unpack
from pipelines.project.layout import Project
from pipelines.project.scaffold import dvc
from pipelines.scoring.scorer import Scorer, Trial
from pipelines.stages.evaluate import estimate_all
from pipelines.stages.train import git_commit, work_folder
from pipelines.training.jobs import RECORD, job_for
from pipelines.training.outputs import Trained
from registry.errors import InputError, RegistryError, StoreError, gist
from registry.interface import Array, manifest_key
from registry.values.documents import canonical
from registry.values.manifest import Blob

Label = TypeVar("Label")
_SWEEPS = ("interpolation", "analogy", "soups", "online", "swaps")
_RETRIES = 3


def run_on(project: Project, address: str, store: str | None) -> None:
    settings, entries = project.params.ray, list(project.params.tasks)
    store = store or settings.store or os.environ.get("TVEC_STORE")
    if not (store and store.startswith("s3://")) and address != "local":
        raise InputError(
            "Workers share no disk with this machine. Give --store s3://bucket/prefix, or set `ray.store`."
        )
    dvc(project.root, "repro", "base", *(f"split-{entry}" for entry in entries))
    try:
        ray.init(
            address,
            include_dashboard=False if address == "local" else None,
            log_to_driver=False,
            logging_level="ERROR",
        )
    except (ConnectionError, ValueError) as error:
        raise StoreError(f"No Ray cluster answers at {address}: {gist(error)}") from None
    try:
        wanted = {"CPU": settings.cpus, "GPU": settings.gpus}
        if address == "local" and any(ray.cluster_resources().get(name, 0) < n for name, n in wanted.items()):
            raise InputError(
                f"params.yaml: ray: each task needs {wanted}, which this machine does not have. Ask for less."
            )
        with tqdm(desc="Ray tasks", total=0) as bar:
            cluster = Cluster(
                project, f"{store.rstrip('/')}/ray" if store else str(project.scratch.resolve() / "ray"), bar
            )
            if stale := _stale_finetunes(project):
                cluster.train(list(stale.values()))
                dvc(project.root, "repro", "--quiet", *stale)
            cluster.score()
    finally:
        ray.shutdown()


def _stale_finetunes(project: Project) -> dict[str, tuple[str, str]]:
    stages = {
        f"{prefix}-{entry}@{name}": (entry, name)
        for entry, task in project.params.tasks.items()
        for prefix, names in (("train", task.periods), ("variant", task.variants))
        for name in names
    }
    changed = json.loads(dvc(project.root, "status", "--json", *stages, capture=True))
    return {stage: job for stage, job in stages.items() if stage in changed}


class Cluster(Scorer):
    """A scorer that several threads may use."""

    def __init__(self, project: Project, address: str, bar: "tqdm[Any]") -> None:
        self.project, self.address, self.store, self.bar = project, address, store_at(address), bar
        self.trained = Trained(project)
        super().__init__(self.trained, project.scores)
        self._sent: dict[str, Blob | None] = {}
        self._lock = threading.Lock()

    def train(self, names: Sequence[tuple[str, str]]) -> None:
        base, commit, calls, jobs = self.trained.base.manifest.id, git_commit(self.project), [], []
        for entry, name in names:
            job, splits = job_for(self.project, entry, name), self.project.splits(entry)
            if (work_folder(self.project, job) / "result" / RECORD).exists():
                continue
            jobs.append(job)
            if not finished(self.store, job.key):
                self._send(base)
                parcel = pack(self.store, splits, (splits / period / "train.jsonl" for period in job.data))
                calls.append((job.key, (base, job, parcel, commit)))
        list(self._run(worker.finetune, calls))
        for job in jobs:
            work = work_folder(self.project, job)
            shutil.rmtree(work, ignore_errors=True)
            self._fetch(job.key, work / "arriving")
            (work / "arriving").rename(work / "result")

    def score(self) -> None:
        jobs: list[Callable[[], object]] = []
        for entry, task in self.project.params.tasks.items():
            for name in (*task.periods, *task.variants):
                self.trained.of(entry, name)
            jobs.append(partial(estimate_all, self.trained, entry, self))
            setting = experiments.Setting(self.trained, entry, self)
            jobs += [partial(experiments.run, setting, name) for name in task.experiments if name in _SWEEPS]
        # A search waits for each score before it asks for the next, so the searches run side by side.
        pool = ThreadPoolExecutor(16)
        try:
            list(pool.map(lambda job: job(), jobs))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def measure_all(self, trials: Sequence[Trial]) -> Iterator[tuple[Trial, Array]]:
        done, calls = [], []
        for trial in trials:
            if finished(self.store, trial.key):
                done.append(trial)
                continue
            for object_id in (trial.plan.base, *(term.vector for term in trial.plan.terms)):
                self._send(object_id)
            calls.append((trial, (trial.plan, trial.spec, self._rows(trial), trial.precision)))
        for trials_ready in (done, self._run(worker.measure, calls)):
            for trial in trials_ready:
                with TemporaryDirectory() as folder:
                    self._fetch(trial.key, Path(folder))
                    yield trial, load_file(Path(folder) / worker.COUNTS)["counts"]

    def _run(self, function: Callable[..., None], calls: Sequence[tuple[Label, tuple[Any, ...]]]) -> Iterator[Label]:
        """The labels of the calls, as they finish."""
        needs = self.project.params.ray
        remote = ray.remote(num_cpus=needs.cpus, num_gpus=needs.gpus, max_retries=_RETRIES, max_calls=0)(function)
        pending = {remote.remote(self.address, *arguments): label for label, arguments in calls}
        with self._lock:
            self.bar.total = (self.bar.total or 0) + len(pending)
            self.bar.refresh()
        while pending:
            (ready,), _ = ray.wait(list(pending))
            try:
                ray.get(ready)
            except ray.exceptions.RayError as error:
                cause = getattr(error, "cause", error)
                raise (
                    cause if isinstance(cause, RegistryError) else StoreError(f"A Ray task failed: {gist(cause)}")
                ) from None
            self.bar.update()
            yield pending.pop(ready)

    def _send(self, object_id: str) -> None:
        with self._lock:
            if object_id not in self._sent and self.store.size(manifest_key(object_id)) is None:
                self.trained.open(object_id).write(self.store)
            self._sent[object_id] = None

    def _rows(self, trial: Trial) -> Blob | None:
        with self._lock:
            if trial.sample.id not in self._sent:
                data = canonical({"rows": trial.sample.rows})
                self._sent[trial.sample.id] = Blob(sha256=self.store.put_small_blob(data), size=len(data))
            return self._sent[trial.sample.id]

    def _fetch(self, key: str, folder: Path) -> None:
        if not (parcel := finished(self.store, key)):
            raise StoreError(f"A worker's result is not in {self.store}. Give every node the same AWS endpoint.")
        unpack(self.store, parcel, folder)
