"""What `pipelines` may use of a registry's machinery. It is internal: users have `registry.__all__`.

Beside this, `pipelines` uses only the parts that hold no state: values, planning, tasks, tables, files and errors.
"""

from registry.api import Registry
from registry.backend import Backend
from registry.catalog.tracker import Tracker
from registry.files import StrPath
from registry.operations.add import Addition, base_name_of
from registry.resolved import Resolved, merge_of
from registry.store.cache import cache_folder
from registry.store.cached import CachedBucket
from registry.store.folder import FolderStore
from registry.store.objects import Store, blob_key, manifest_key
from registry.weights import compact, geometry
from registry.weights.architecture import Architecture, quietly
from registry.weights.ingest.checkpoint import config_of, fetch
from registry.weights.ingest.draft import Draft, Drafts, draft_base, draft_vector
from registry.weights.layouts import HEAD_START, MODEL_CONFIG
from registry.weights.merge.export import write_base
from registry.weights.merge.layout import Merge, Part
from registry.weights.reader import ObjectReader, Objects, StoredModel
from registry.weights.tensor import Array, Tensor
from registry.weights.tensorfile import read_tensors, write_tensors

__all__ = [  # noqa: RUF022 - grouped by purpose
    # A registry, and its MLflow
    "Addition", "Backend", "Registry", "Resolved", "Tracker", "backend_of",
    # Checkpoints as vectors
    "Draft", "Drafts", "HEAD_START", "MODEL_CONFIG", "base_name_of", "config_of",
    "draft_base", "draft_vector", "fetch",
    # Reading and summing weights
    "Architecture", "Array", "Merge", "Objects", "Part", "StoredModel", "compact", "geometry", "laid_out",
    "merge_of", "quietly", "write_base", "Tensor", "read_tensors", "write_tensors",
    # Stores, through which Ray's workers exchange files
    "CachedBucket", "FolderStore", "ObjectReader", "Store", "blob_key", "cache_folder", "manifest_key",
]  # fmt: skip


def backend_of(registry: Registry | StrPath | None) -> Backend:
    """The backend of a registry, of a location, or of the default registry."""
    return (registry if isinstance(registry, Registry) else Registry(registry))._backend


def laid_out(found: Resolved) -> Merge:
    """The sum behind a resolved model."""
    return found._merge
