"""Find a series, wait for one's turn at it, and bring its journal and its registry into step."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout

from pipelines.project.record import recorded_task, settings_source
from pipelines.series.erasing import erase_forgotten
from pipelines.series.journal.entries import Adopted, Decided, Entry, Failed, Relabelled
from pipelines.series.journal.following import followed, foreign_entries, unentered
from pipelines.series.journal.storage import Journal, OvertakenError
from pipelines.series.migration import earlier_entries
from pipelines.series.opened import OpenSeries, scratch_of
from pipelines.series.reporting.publishing import publish
from registry.backend import Backend, recorded
from registry.data.kept import stores_of_task
from registry.errors import ConflictError, HeldError, ResolveError, explaining_a_full_disk, gist, some
from registry.operations.register import Newcomer
from registry.planning.query import Query
from registry.store.waiting import attempts
from registry.values.index import Index
from registry.values.names import suggestion
from registry.values.relabelling import Relabelling, label_changes
from registry.values.version import Series


@contextmanager
def turn_at(backend: Backend, task: str, work: str = "") -> Iterator[Path]:
    """Wait until no other call on this machine is changing a task, and give a private, temporary folder.

    What a killed call left there is deleted.
    """
    backend.location.check_writable()
    scratch = scratch_of(backend, task, work)
    folder = scratch.with_suffix(".work")
    with explaining_a_full_disk(), ExitStack() as stack:
        lock = FileLock(scratch.with_suffix(".lock"), is_singleton=True)
        for _ in attempts(f"the task {task}", wait=True, pause=0.1):
            with suppress(Timeout):
                stack.enter_context(lock.acquire(timeout=0))
                break
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(0o700)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def find_series(backend: Backend, query: Query) -> Series | None:
    """The one series that a query means. If the registry has lost it, its journal names it."""
    index = backend.index()
    found = []
    with suppress(ResolveError):
        found = query.matching({series: own for series, own in index.series.items() if not series.variant})
    if not found:
        stores = stores_of_task(backend.location.address, query.task, query.domain)
        journals = (Journal(store, writable=False).state for store in stores)
        found = [state.settings.series for state in journals if state.settings and state.has_trained]
        found = [series for series in found if series.base.startswith(query.base or "")]
    found = [series for series in found if index.current(series)] or found
    if len(found) > 1:
        names = (index.series[series][0].name if series in index.series else series.domain for series in found)
        raise ResolveError(f"The task {query.task!r} fits several series: {some(names)}. Name the domain or the base.")
    return found[0] if found else None


def existing(backend: Backend, query: Query) -> Series:
    """The same, for a series that has to exist."""
    if not (series := find_series(backend, query)):
        known = suggestion(str(query.task), {version.task for version in backend.index().versions})
        raise ResolveError(f"There is no series {query.task!r}. {known} To start one, run `tvec train`.")
    return series


@contextmanager
def looking_at(backend: Backend, query: Query, folder: Path | None = None) -> Iterator[OpenSeries]:
    """A series as it would be once it had caught up. Nothing is written."""
    with TemporaryDirectory() as temporary:
        series = OpenSeries(backend, existing(backend, query), folder or Path(temporary), writable=False)
        start(series, adopting=True)
        yield series


@contextmanager
def changing(series: OpenSeries, adopting: bool = False) -> Iterator[OpenSeries]:
    """A series that no other machine trains meanwhile. An error on the way is entered in its journal."""
    journal = series.journal
    with journal.store.lock():
        journal.read_on()
        published = series.state.last_rest
        start(series, adopting)
        try:
            erase_forgotten(series)
            follow(series)
            yield series
        except Exception as error:
            with suppress(Exception):
                if series.state.has_trained and not isinstance(error, HeldError):
                    journal.append(Failed(note=gist(error)))
                publish(series)
            raise
        finally:
            with suppress(Exception):  # These only save time, or add a safeguard.
                journal.copy_if_due()
                if series.own.versions:
                    series.backend.mark_journal(series.key, series.state.entries[-1].hash)
        if any(entry.kind not in ("called", "rested") for entry in series.state.entries[published:]):
            publish(series)


def enter(series: OpenSeries, *entries: Entry) -> None:
    """Append entries that hold whatever another writer has appended meanwhile."""
    while True:
        with suppress(OvertakenError):
            return series.journal.append(*entries)


def catch_up(series: OpenSeries, adopting: bool = False) -> bool:
    """Enter what others have done meanwhile, in the journal or in the registry. Says whether there was anything."""
    before = len(series.state.entries)
    while True:
        series.journal.read_on()
        series.read_registry()
        if recorded(series.own) is not series.own:
            series.backend.change(lambda index: index)
            series.read_registry()
        mark = series.backend.journal_mark(series.key) if series.own.versions else None
        foreign = {*foreign_entries(series.state, series.own), *filter(None, [mark])} - series.state.known
        if foreign and not adopting:
            raise _other_journal(series)
        with suppress(OvertakenError):
            for entry in (*_changes_of_labels(series), *unentered(series.state, series.own, adopting)):
                series.journal.append(entry)
            series.journal.append(*([Adopted(entries=tuple(sorted(foreign)))] if foreign else []))
            return len(series.state.entries) > before


def follow(series: OpenSeries, newcomers: Sequence[Newcomer] = ()) -> None:
    """Make the registry say what the journal does, together with storing some new versions."""
    state = series.state

    def edit(index: Index) -> Index:
        own = index.only([series.key])
        # A person who chose a moment ago is entered first, and so has the last word.
        return index if any(unentered(state, own)) else index.with_versions(followed(state, own))

    if newcomers or followed(state, series.own):
        series.backend.change(edit, newcomers, entry=state.entries[-1].hash)
        series.read_registry()
    recorded = {reference.id for reference in series.own.evidence}
    wanted = [(change, arrival.status) for change, arrival in series.relabellings] if series.own.versions else []
    undone = {change.id for change, is_undone in _registered_changes(series) if is_undone} if wanted else set()
    lacking = [change for change, status in wanted if status == "accepted" and change.id not in recorded]
    lacking += [c.undoing() for c, status in wanted if status == "undone" and c.id in recorded - undone]
    if lacking:
        series.backend.record(lacking)
        series.read_registry()


def start(series: OpenSeries, adopting: bool) -> None:
    """Give a series of an earlier release its journal, and take the settings that it has."""
    series.read_registry()
    if not series.state.entries:
        series.journal.append(*earlier_entries(series))
    catch_up(series, adopting)
    if series.own.versions and not (series.state.settings and series.state.has_trained):
        source = settings_source(series.own.versions)
        enter(series, *series.set_to(recorded_task(source, series.backend.objects), source.period))
    if task := series.recorded_task():
        series.task = task


def _registered_changes(series: OpenSeries) -> list[tuple[Relabelling, bool]]:
    return label_changes(series.backend.planner(series.own).records(series.key))


def _changes_of_labels(series: OpenSeries) -> Iterator[Entry]:
    """The changes of labels that the registry has made or undone, as by a pull, and that the journal lacks."""
    known = {arrival.entry.id: arrival for _, arrival in series.relabellings}
    for change, is_undone in _registered_changes(series):
        if change.id not in known and not is_undone:
            yield Relabelled(id=change.id, change=change.to_bytes().decode(), note=change.summary)
        elif is_undone and change.id in known and known[change.id].status == "accepted":
            yield Decided(batch=known[change.id].batch, status="undone")


def _other_journal(series: OpenSeries) -> ConflictError:
    fault = "is older than the one that it has followed, or another" if series.state.entries else "is empty"
    return ConflictError(
        f"The registry has {series.key.task}, but its journal in {series.journal.store} {fault}. Nothing was changed. "
        "Set TVEC_ROWS to where the series' rows are kept, or restore their latest copy. To go on from the rows that "
        f"are here, run `tvec adopt {series.named}`."
    )
