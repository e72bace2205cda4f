"""Stored objects, opened for reading. Every read is verified."""

import hashlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, lru_cache
from typing import Protocol

import numpy as np
from cachetools import LRUCache

from registry.errors import DamagedError, WeightsError
from registry.store.objects import Store
from registry.values.documents import digest
from registry.values.manifest import Manifest, Stored
from registry.weights.codecs import codec
from registry.weights.tensor import Array, Tensor, chunk_check, raw
from registry.weights.tensorfile import InFile, read_tensors

FILE_LIMIT = 128 << 20
"""The size limit for a tokenizer or config file."""


class Verified(Tensor):
    """A stored tensor that is checked as it is read.

    Raises once its last unread chunk shows that the bytes are not those described. Every later read raises too, since
    threads share the tensor, and only one of them reads that chunk.
    """

    def __init__(self, inner: Tensor, stored: Stored, complaint: Callable[[str], Exception]) -> None:
        self.dtype = stored.dtype
        self.shape = stored.shape
        self.stored = stored
        self._inner = inner
        self._complaint = complaint
        self._checks: dict[int, int] = {}
        self._is_damaged = False
        self._lock = threading.Lock()

    def chunk(self, index: int, slot: str = "read") -> Array:
        try:
            chunk = self._inner.chunk(index, slot)
        except (WeightsError, FileNotFoundError) as error:
            raise self._complaint(f"cannot be read ({error})") from None
        check = chunk_check(chunk, index)
        with self._lock:
            is_new = index not in self._checks
            if self._checks.setdefault(index, check) != check:
                self._is_damaged = True
            elif is_new and len(self._checks) == len(self.chunks):
                self._is_damaged |= sum(self._checks.values()) % (1 << 64) != self.stored.check
            if self._is_damaged:
                raise self._complaint("does not match its checksum")
        return chunk

    def check_hash(self) -> None:
        """Raise unless the tensor has its SHA-256."""
        sha256 = hashlib.sha256()
        for index in self.chunks:
            sha256.update(raw(self.chunk(index)))
        if sha256.hexdigest() != self.stored.sha256:
            raise self._complaint("does not match its hash")


class _Stepped(Verified):
    """A tensor of a compact vector: the base's, plus a whole number of steps."""

    def __init__(self, counts: Verified, step: float, base: Verified) -> None:
        self.dtype = "F32"
        self.shape = counts.shape
        self._parts = (counts, base)
        self._step = np.float32(step)
        sha256 = digest([counts.stored.sha256, step, base.stored.sha256])
        self.stored = Stored(dtype="F32", shape=counts.shape, sha256=sha256, check=0)

    def chunk(self, index: int, slot: str = "read") -> Array:
        values = np.multiply(self._parts[0].chunk(index, "counts"), self._step, out=self.buffer(index, slot))
        values += self._parts[1].chunk(index, "reference").astype(np.float32, copy=False)
        return values

    def check_hash(self) -> None:
        for part in self._parts:
            part.check_hash()


class _Unopened(Tensor):
    """A tensor whose file is opened at the first read, so that a merge can be laid out from manifests alone."""

    def __init__(self, opener: Callable[[], Tensor]) -> None:
        self._opener = cache(opener)

    def chunk(self, index: int, slot: str = "read") -> Array:
        return self._opener().chunk(index, slot)


class _Kept(Verified):
    """A tensor that stays in memory once it was read and verified, for as long as there is room."""

    def __init__(self, inner: Verified, memory: "LRUCache[str, Array]", lock: threading.Lock) -> None:
        self.dtype = inner.dtype
        self.shape = inner.shape
        self.stored = inner.stored
        self._tensor = inner
        self._memory = memory
        self._lock = lock

    def chunk(self, index: int, slot: str = "read") -> Array:
        with self._lock:
            values = self._memory.get(self.stored.sha256)
        if values is None:
            with ThreadPoolExecutor(1) as pool:  # This thread's buffers are in use.
                values = pool.submit(self._tensor.whole).result().reshape(-1)
            with self._lock:
                self._memory[self.stored.sha256] = values
        return values[self.extent(index)]

    def check_hash(self) -> None:
        self._tensor.check_hash()


class StoredModel(ABC):
    """A base, or a vector with its base."""

    def __init__(self, manifest: Manifest, base: "StoredModel | None") -> None:
        self.manifest = manifest
        self.base = base
        self._tensors: dict[str, Verified] = {}
        self._factors: dict[str, tuple[Array, Array]] = {}

    def tensor(self, name: str) -> Verified:
        """A tensor that the object stores."""
        if (tensor := self._tensors.get(name)) is None:
            tensor = self._open(name)
            weight = self.manifest.weights.get(name)
            if weight and weight.step is not None:
                if not (base := self.base_tensor(name)) or base.shape != tensor.shape:
                    raise DamagedError(f"The manifest {self.manifest.id} counts {name!r} from what its base has not.")
                tensor = _Stepped(tensor, weight.step, base)
            self._tensors[name] = tensor
        return tensor

    def base_tensor(self, name: str) -> Verified | None:
        """What the base has in the place of this weight, whatever its shape."""
        weight = self.manifest.weights.get(name)
        if not (self.base and weight and weight.base):
            return None
        tensor = self.base.tensor(weight.base)
        if name not in self.manifest.stored and tensor.shape != weight.shape:
            raise DamagedError(f"The manifest {self.manifest.id} gives {name!r} a shape that its base has not.")
        return tensor

    def start(self, name: str) -> Verified | None:
        """What a tensor of a new head was before any finetuning, if the vector records that."""
        return self.tensor(f"{name}/start") if f"{name}/start" in self.manifest.stored else None

    def reference(self, name: str) -> Verified | None:
        """The base's tensor, if this stored one is a changed copy of it."""
        tensor = self.base_tensor(name)
        if tensor and self.manifest.weights[name].step is not None:
            return None
        return tensor if tensor and tensor.shape == self.manifest.stored[name].shape else None

    def factors(self, name: str) -> tuple[Array, Array]:
        """`left @ right` is the unscaled LoRA update, in the orientation of the weight."""
        if name not in self._factors:
            a, b = (self.tensor(f"{name}/{side}").whole().astype(np.float32, copy=False) for side in "AB")
            lora = self.manifest.weights[name].lora
            self._factors[name] = (b, a) if lora and lora.module == "linear" else (a.T, b.T)
        return self._factors[name]

    @abstractmethod
    def file(self, name: str) -> bytes:
        """The bytes of a config or tokenizer file."""

    @abstractmethod
    def _open(self, name: str) -> Verified: ...


class _InStore(StoredModel):
    def __init__(
        self, store: Store, manifest: Manifest, base: StoredModel | None, keep: Callable[[Verified], Verified]
    ) -> None:
        super().__init__(manifest, base)
        self.store = store
        self._keep = keep

    def file(self, name: str) -> bytes:
        file = self.manifest.files[name]
        return self.store.small_blob(file.sha256, min(file.size, FILE_LIMIT))

    @cached_property
    def _entries(self) -> dict[str, InFile]:
        if not (blob := self.manifest.blob):
            return {}
        try:
            return read_tensors(self.store.path(blob))
        except WeightsError:
            raise self.store.damaged(blob.sha256, "its header cannot be read") from None

    def _open(self, name: str) -> Verified:
        def complaint(problem: str) -> Exception:
            blob = self.manifest.blob.sha256 if self.manifest.blob else self.manifest.id
            vars(self).pop("_entries", None)  # The next attempt looks at the store afresh.
            self._tensors.clear()
            return self.store.damaged(blob, f"the tensor {name!r} of the object {self.manifest.id[:12]} {problem}")

        def opened() -> Tensor:
            if name not in self._entries:
                raise complaint("is missing")
            return codec(self.manifest.codec).read(
                self._entries[name], self.manifest.stored[name], self.reference(name)
            )

        if not (stored := self.manifest.stored.get(name)):
            raise complaint("is missing")
        return self._keep(Verified(_Unopened(opened), stored, complaint))


class Objects(Protocol):
    """Bases and vectors, by id."""

    def open(self, object_id: str) -> StoredModel:
        """A base or a vector."""

    def prefetch(self, object_ids: Iterable[str]) -> None:
        """Have these at hand."""


class ObjectReader:
    """The objects of a store. It keeps recently used ones open, and up to `kept_bytes` of their tensors in memory."""

    def __init__(self, store: Store, kept_bytes: int = 0) -> None:
        self.store = store
        self._lock = threading.Lock()
        self._memory = LRUCache[str, Array](kept_bytes, getsizeof=lambda values: values.nbytes)
        self._recent = lru_cache(maxsize=128)(self._open)

    def open(self, object_id: str) -> StoredModel:
        # Another process may have collected it, or stored it anew in another codec.
        found = self._recent(object_id, self.store.stamp(object_id))
        if found.base and found.base is not self.open(found.base.manifest.id):
            self._recent.cache_clear()
            return self.open(object_id)
        return found

    def prefetch(self, object_ids: Iterable[str]) -> None:
        self.store.prefetch(object_ids)

    def _open(self, object_id: str, stamp: object) -> StoredModel:
        manifest = self.store.manifest(object_id)
        return _InStore(self.store, manifest, self.open(manifest.base) if manifest.base else None, self._keep)

    def _keep(self, tensor: Verified) -> Verified:
        return _Kept(tensor, self._memory, self._lock) if 0 < tensor.nbytes <= self._memory.maxsize else tensor
