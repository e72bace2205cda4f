"""Do ahead of time, on Ray, what the out-of-date stages would compute.

Results land where the stages look first: finetunes in their work folders, scores in the cache. `dvc repro` then
runs every stage as usual and finds the work done, so DVC alone writes outputs, its lock file and the registry.
"""

import json
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import ray
from safetensors.numpy import load_file
from tqdm import tqdm

from pipelines import experiments
from pipelines.cluster import worker
from pipelines.cluster.pool import Pool
from pipelines.cluster.transfer import finished, store_at, unpack
from pipelines.project.layout import Project
from pipelines.project.scaffold import dvc
from pipelines.scoring.scorer import Scorer, Trial
from pipelines.scoring.study import Study
from pipelines.stages.train import train_all
from pipelines.training.jobs import Job
from pipelines.training.trainer import Finetune, Trainer
from registry.errors import InputError, RegistryError, StoreError, gist, say
from registry.store.objects import manifest_key
from registry.weights.ingest.draft import Drafts
from registry.weights.tensor import Array

Label = TypeVar("Label")
_SWEEPS = ("interpolation", "analogy", "soups", "online", "swaps")


def run_on(project: Project, address: str, store: str | None) -> None:
    """Have a Ray cluster do a project's finetunes and scores. `store` is how files reach the workers."""
    settings = project.params.ray
    entries = list(project.params.tasks)
    store = store or settings.store or os.environ.get("TVEC_STORE")
    if not (store and store.startswith("s3://")) and address != "local":
        raise InputError(
            "Workers share no disk with this machine. Give --store s3://bucket/prefix, or set `ray.store`."
        )
    bases = {f"base-{entry}" if project.has_own_base(entry) else "base" for entry in entries}
    dvc(project.root, "repro", *sorted(bases), *(f"split-{entry}" for entry in entries))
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
        with tqdm(desc="Ray tasks", total=0, disable=None) as bar:
            cluster = Cluster(
                project, f"{store.rstrip('/')}/ray" if store else str(project.scratch.resolve() / "ray"), bar
            )
            with closing(cluster.pool):
                if stale := _stale_finetunes(project):
                    cluster.train(stale.values())
                    dvc(project.root, "repro", "--quiet", *stale)
                cluster.score()
        say(f"Ray tasks done: {bar.total}.")
    finally:
        ray.shutdown()


def _stale_finetunes(project: Project) -> dict[str, tuple[str, str]]:
    """The training stages that are out of date, each with its task and its period or variant. A chain has none."""
    stages: dict[str, tuple[str, str]] = {}
    for entry, task in project.params.tasks.items():
        loops = (("train", task.periods), ("variant", task.variants))
        apart = {f"{prefix}-{entry}@{name}": (entry, name) for prefix, names in loops for name in names}
        stages |= {f"train-{entry}": (entry, "")} if task.chained else apart
    changed = json.loads(dvc(project.root, "status", "--json", *stages, capture=True))
    return {stage: job for stage, job in stages.items() if stage in changed}


def _side_by_side(jobs: Sequence[Callable[[], object]], most: int) -> None:
    pool = ThreadPoolExecutor(most)
    try:
        list(pool.map(lambda job: job(), jobs))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class Cluster(Scorer):
    """Has Ray's workers train and score. Several threads may use it."""

    def __init__(self, project: Project, address: str, bar: "tqdm[Any]") -> None:
        self.project = project
        self.address = address
        self.store = store_at(address)
        self.bar = bar
        super().__init__(Drafts(), project.scores)
        self._sent: set[str] = set()
        self._lock = threading.Lock()
        self.pool = Pool(project.params.ray)

    def train(self, stages: Iterable[tuple[str, str]]) -> None:
        """Do these stages' finetunes. Those of one chain go in order, beside everything else."""
        names = defaultdict[str, list[str]](list)
        for entry, name in stages:
            names[entry].append(name)
        _side_by_side([partial(self._train_task, entry, own) for entry, own in names.items()], 256)

    def _train_task(self, entry: str, names: Sequence[str]) -> None:
        trainer = Trainer.of(self.project, entry, self.objects)
        self._send(trainer.base.manifest.id)

        def run(job: Job) -> Finetune:
            return trainer.read(trainer.finished(job) or self._finetune(trainer, job))

        if trainer.task.chained:
            train_all(trainer, run)
        else:
            _side_by_side([partial(trainer.make, name, run) for name in names], 256)

    def _finetune(self, trainer: Trainer, job: Job) -> Path:
        result = trainer.result(job)
        if trainer.is_waiting(job):
            return result
        if not finished(self.store, job.key):
            if job.parent:
                self._send(job.parent)
            # Rows travel with the call. The store is shared, and would keep them.
            splits = {period: trainer.splits.path(period, "train").read_bytes() for period in (*job.data, *job.earlier)}
            arguments = (trainer.base.manifest.id, job, splits, trainer.git_commit)
            list(self._run(worker.finetune, [(job.key, arguments)]))
        trainer.discard(job)
        self._fetch(job.key, result.with_name("arriving"))
        return result.with_name("arriving").rename(result)

    def score(self) -> None:
        """Fill the cache with the scores that evaluation and the sweeps will ask for."""
        self.objects.held.clear()  # The stages have moved what was trained.
        jobs: list[Callable[[], object]] = []
        for entry, task in self.project.params.tasks.items():
            study = Study.of(self.project, entry, self, with_lm=True)
            jobs.append(study.matrix)
            jobs += [partial(experiments.module(name).run, study) for name in task.experiments if name in _SWEEPS]
        # A search waits for each score before it asks for the next, so the searches run side by side.
        _side_by_side(jobs, 16)

    def measure_all(self, trials: Sequence[Trial]) -> Iterator[tuple[Trial, dict[str, Array]]]:
        done = []
        calls = []
        for trial in trials:
            if finished(self.store, trial.key):
                done.append(trial)
                continue
            for object_id in (trial.plan.base, *(term.vector for term in trial.plan.terms)):
                self._send(object_id)
            calls.append((trial, (trial.plan, trial.spec, trial.sample, trial.types)))
        for trials_ready in (done, self._run(worker.measure, calls)):
            for trial in trials_ready:
                with TemporaryDirectory() as folder:
                    self._fetch(trial.key, Path(folder))
                    yield trial, load_file(Path(folder) / worker.COUNTS)

    def _run(self, function: Callable[..., None], calls: Sequence[tuple[Label, tuple[Any, ...]]]) -> Iterator[Label]:
        """The labels of the calls, as they finish."""
        pending = {self.pool.submit(function, self.address, *arguments): label for label, arguments in calls}
        with self._lock:
            self.bar.total = (self.bar.total or 0) + len(pending)
            self.bar.refresh()
        for ready in as_completed(pending):
            try:
                ready.result()
            except ray.exceptions.RayError as error:
                cause = getattr(error, "cause", error)
                raise (
                    cause if isinstance(cause, RegistryError) else StoreError(f"A Ray task failed: {gist(cause)}")
                ) from None
            self.bar.update()
            yield pending[ready]

    def _send(self, object_id: str) -> None:
        with self._lock:
            if object_id not in self._sent and self.store.size(manifest_key(object_id)) is None:
                self.objects.held[object_id].write(self.store)
            self._sent.add(object_id)

    def _fetch(self, key: str, folder: Path) -> None:
        if not (stored := finished(self.store, key)):
            raise StoreError(f"A worker's result is not in {self.store}. Give every node the same AWS endpoint.")
        unpack(self.store, stored, folder)
