"""Find what is damaged in a store."""

from collections.abc import Iterable
from functools import cache

from tqdm import tqdm

from registry.errors import DamagedError
from registry.index import Index
from registry.manifest import Blob
from registry.store.objects import Store


def objects_of(index: Index) -> list[str]:
    """What the kept versions need, bases first."""
    kept = [version for version in index.versions if not version.retired]
    return list(dict.fromkeys([*(v.base for v in kept), *(v.vector for v in kept)]))


def damaged_objects(store: Store, object_ids: Iterable[str]) -> dict[str, str]:
    """The objects that are missing or do not match their hashes, each with what is wrong."""

    @cache
    def blob_problem(blob: Blob) -> str | None:
        try:
            store.check_blob(blob)
        except DamagedError as error:
            return str(error)
        return None

    problems = {}
    for object_id in tqdm(list(object_ids), "Checking", leave=False, delay=1):
        try:
            problem = next(filter(None, map(blob_problem, store.manifest(object_id).blobs)), None)
        except DamagedError as error:
            problem = str(error)
        if problem:
            problems[object_id] = problem
    return problems


def damaged_evidence(store: Store, index: Index) -> dict[str, str]:
    problems = {}
    for reference in index.evidence:
        try:
            store.small_blob(reference.id)
        except DamagedError as error:
            problems[reference.id] = str(error)
    return problems
