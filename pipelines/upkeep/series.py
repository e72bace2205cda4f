"""One call's work on one series: its settings, whose turn it is, and the way from a job to a registered version."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock, Timeout

from pipelines.project.bases import ORIGIN, fetch_base, is_encoder, settled
from pipelines.project.defaults import default_keys, task_with
from pipelines.project.params import Task, overlaid
from pipelines.project.record import recorded_keys, settling_version
from pipelines.tracking import live
from pipelines.training.trainer import Trainer
from registry.backend import Backend
from registry.errors import ResolveError, explaining_a_full_disk, some
from registry.files import cache_folder, write_json
from registry.planning.query import Query
from registry.store.waiting import attempts
from registry.tasks import kind
from registry.tasks.model import spec_of
from registry.values.documents import digest, parse_json
from registry.values.labels import LabelMap
from registry.values.manifest import TaskSpec
from registry.values.names import key
from registry.values.timeline import Timeline
from registry.values.version import Version
from registry.weights.ingest.draft import Drafts
from registry.weights.merge.export import write_base


@contextmanager
def turn_at(backend: Backend, task: str, work: str = "") -> Iterator[Path]:
    """Wait until no other call on this machine is changing a task, and give a temporary folder.

    Between machines, a version goes live only if its period stands as it did when it was judged.
    """
    backend.location.check_writable()
    with explaining_a_full_disk(), ExitStack() as stack:
        lock = FileLock(scratch_of(backend, task, work).with_suffix(".lock"), is_singleton=True)
        for _ in attempts(f"the task {task}", wait=True, pause=0.1):
            with suppress(Timeout):
                stack.enter_context(lock.acquire(timeout=0))
                break
        yield Path(stack.enter_context(TemporaryDirectory()))


def scratch_of(backend: Backend, task: str, work: str = "") -> Path:
    """Where a task's unfinished training is kept, for a later call to take up."""
    return cache_folder() / "tasks" / digest([backend.location.address, key(task), work])[:32]


def versions_of(backend: Backend, query: Query) -> list[Version]:
    """Those of the one series that a query means, whether or not any is current. None if there is no such series."""
    everything = {series: versions for series, versions in backend.index().series.items() if not series.variant}
    try:
        found = [everything[series] for series in query.matching(everything)]
    except ResolveError:
        return []
    found = [own for own in found if any(v.current for v in own)] or found
    if len(found) > 1:
        raise ResolveError(
            f"The task {query.task!r} fits several series: {some(own[0].name for own in found)}. "
            f"Name the domain or the base."
        )
    return found[0]


@dataclass
class Upkeep:
    """A series, new or not, with the settings that this call trains by."""

    backend: Backend
    task: Task
    folder: Path
    """A temporary one, for the base and the splits."""
    known: Version | None = None
    """The version that the settings are inherited from."""
    drafts: Drafts = field(init=False)

    def __post_init__(self) -> None:
        self.drafts = Drafts(self.backend.objects)

    @staticmethod
    def of(backend: Backend, versions: Sequence[Version], folder: Path) -> "Upkeep":
        """A series as it stands."""
        known = settling_version(versions)
        config = base_config(backend, known)
        return Upkeep(backend, settled(task_with(inherited_keys(backend, known, config), {}), config), folder, known)

    @property
    def splits(self) -> Path:
        """The folder of this call's splits."""
        return self.folder / "splits"

    @cached_property
    def changes(self) -> LabelMap:
        """What has become of the series' labels."""
        return self.backend.planner().labels(self.known.series) if self.known else LabelMap()

    def current(self) -> Timeline:
        """The series' current versions, as the registry has them now."""
        return self.backend.index().current(self.known.series) if self.known else Timeline()

    def labels(self) -> list[str]:
        """Those of its newest vector."""
        current = self.current()
        return list(spec_of(self.backend.objects.open(current.newest.vector)).labels) if current else []

    def trainer(self, periods: Sequence[str], labels: Sequence[str]) -> Trainer:
        """A trainer for the periods that were split. A base that was not fetched comes from the registry itself."""
        base, task = self.folder / "base", self.task.model_copy(update={"periods": tuple(periods)})
        if not base.exists() and self.known:
            base.mkdir()
            write_base(self.backend.objects.open(self.known.base), base)
            write_json(base / ORIGIN, task.base.model_dump())
        elif not base.exists():
            fetch_base(task.base, base, link=True)
        scratch, watcher = scratch_of(self.backend, task.name), partial(live, self.backend, task)
        return Trainer(
            task, task.spec(labels), base, self.splits, scratch, self.drafts, watcher=watcher, changes=self.changes
        )


def base_config(backend: Backend, version: Version) -> dict[str, Any]:
    """The config of a version's base, as the registry has it."""
    return parse_json(backend.objects.open(version.base).file("config.json"), "The base's config")


def inherited_keys(backend: Backend, known: Version, config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of a series' task. One that was imported is trained on as a new one would be."""
    spec = _spec_of(backend, known)
    defaults = (
        {"promote": "baseline"} if known.origin.parameters else default_keys(kind(spec.kind), is_encoder(dict(config)))
    )
    return dict(overlaid(defaults, recorded_keys(known, spec)))


def _spec_of(backend: Backend, version: Version) -> TaskSpec:
    """A version that was trained here has it in its lineage, even after its vector was collected."""
    flat = version.origin.parameters
    if "kind" in flat:
        return TaskSpec.model_validate({name: flat[name] for name in TaskSpec.model_fields if name in flat})
    return spec_of(backend.objects.open(version.vector))
