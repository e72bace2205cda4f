"""Turn a base or a finetune into a stored object."""

import shutil
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import median
from tempfile import mkdtemp

from registry.errors import WeightsError, some, warn
from registry.store.files import file_digest, scratch_file
from registry.store.objects import Store, blob_key, manifest_key
from registry.values.manifest import Blob, Manifest, TaskSpec, Weight
from registry.weights.architecture import architecture_of
from registry.weights.codecs import codec
from registry.weights.ingest.adapter import read_adapter
from registry.weights.ingest.checkpoint import completed, is_adapter, left_behind, module_tensors
from registry.weights.ingest.identity import Scan, describe_file, scan, vocabulary_of
from registry.weights.ingest.source import Checkpoint, counterparts, in_layout_of, read_full
from registry.weights.layouts import HEAD_START
from registry.weights.reader import Objects, StoredModel, Verified
from registry.weights.tensor import FLOATS, Tensor, on_all_cores, widest
from registry.weights.tensorfile import read_tensors


class Draft(StoredModel):
    """An object that is checked and has its id, but still lies in its checkpoint's folder."""

    cosine: float = 1
    """The cosine between a typical matrix and the base's."""

    def __init__(
        self, manifest: Manifest, source: Checkpoint, tensors: dict[str, Tensor], base: StoredModel | None = None
    ) -> None:
        super().__init__(manifest, base)
        self.source = source
        self.tensors = tensors
        self._stores: set[str] = set()

    def file(self, name: str) -> bytes:
        return self.source.files[name]

    def _open(self, name: str) -> Verified:
        changed = f"{self.source.folder} changed while it was read. Use it once it is fully saved."
        return Verified(self.tensors[name], self.manifest.stored[name], lambda _: WeightsError(changed))

    def write(self, store: Store, codec_name: str = "raw") -> None:
        """Store the object, unless it is there and whole. That is hashed only the first time that this is asked."""
        if str(store) not in self._stores or store.size(manifest_key(self.manifest.id)) is None:
            self._write(store, codec_name)
        self._stores.add(str(store))

    def _write(self, store: Store, codec_name: str) -> None:
        encoder = codec(codec_name)
        for data in self.source.files.values():
            store.put_small_blob(data)
        if not store.problems([self.manifest.id]):
            self._update(store)
            return
        blob = None
        if self.tensors:
            checked = {name: self._open(name) for name in self.tensors}
            references = {name: found for name in self.tensors if (found := self.reference(name))}
            with scratch_file(store.scratch) as temporary:
                encoder.write(temporary, checked, references)
                blob = Blob(sha256=file_digest(temporary), size=temporary.stat().st_size)
                store.take(blob_key(blob.sha256), temporary)
        store.put_manifest(self.manifest.model_copy(update={"blob": blob, "codec": codec_name}))

    def _update(self, store: Store) -> None:
        """Update what is no part of a stored object's id, such as a base's tokenizer."""
        stored = store.manifest(self.manifest.id)
        own = self.manifest
        later = {"files": completed(own.files, stored.files), "saved_as": own.saved_as, "adapter": own.adapter}
        if (updated := stored.model_copy(update=later)).sealed() != stored.sealed():
            store.put_manifest(updated)


def draft_base(folder: Path) -> Draft:
    """Read and hash a base."""
    source = read_full(folder)
    scans = _scan_all(source, source.tensors, {})
    for alias, first in source.architecture.ties.items():
        if alias in scans and scans[alias].stored == scans[first].stored:
            del scans[alias], source.tensors[alias]
    manifest = Manifest(
        weights={name: Weight(dtype=t.dtype, shape=t.shape) for name, t in source.tensors.items()},
        stored={name: found.stored for name, found in scans.items()},
        files={name: describe_file(name, data) for name, data in source.files.items()},
    )
    return Draft(manifest, source, source.tensors)


def draft_vector(
    folder: Path,
    base: Draft,
    task: TaskSpec | None,
    ignore_unknown_options: bool = False,
    problem_type: str | None = None,
) -> Draft:
    """Read and hash a finetune of `base`. What was merged or converted lies on disk while the draft lives.

    `problem_type` is what its head is said to be.
    """
    scratch = Path(mkdtemp())
    modules = module_tensors(folder)
    try:
        if is_adapter(folder):
            source = read_adapter(folder, base.source, scratch, task.labels if task else (), ignore_unknown_options)
        else:
            source = in_layout_of(base.source, read_full(folder, base.source), scratch)
        source.tensors |= modules
        if problem_type and source.config.get("problem_type") != problem_type:
            if source.config.get("problem_type") and not is_adapter(folder):
                raise WeightsError(f"{folder} has the problem_type {source.config['problem_type']}. Leave out --kind.")
            source.set_config(source.config | {"problem_type": problem_type})
        draft = _draft(source, base, task)
    except BaseException:
        shutil.rmtree(scratch)
        raise
    if any(scratch.iterdir()):
        weakref.finalize(draft, shutil.rmtree, scratch, ignore_errors=True)
    else:
        scratch.rmdir()
    if unread := [name for name in left_behind(folder) if name.endswith((".py", ".tiktoken"))]:
        warn(f"{folder} also holds {some(unread)}, which the vector leaves out. If the model needs that, it differs.")
    return draft


def _draft(source: Checkpoint, base: Draft, task: TaskSpec | None) -> Draft:
    inherited = counterparts(base.source, source.architecture)
    originals = {name: base.tensors[own] for name, own in inherited.items()}
    _check_shapes(source, originals)
    for alias, first in source.architecture.ties.items():
        if first in source.tensors:
            source.tensors.setdefault(alias, source.tensors[first])
    references = {n: t for n, t in originals.items() if n in source.tensors and t.shape == source.tensors[n].shape}
    factors = {
        f"{name}/{side}": t for name, (_, *pair) in source.lora.items() for side, t in zip("AB", pair, strict=True)
    }
    own = {name: tensor for name, tensor in source.tensors.items() if tensor is not originals.get(name)}
    own |= factors | _head_start(source)
    scans = {
        name: Scan(base.manifest.stored[inherited[name]], True, None) for name in source.tensors.keys() - own.keys()
    }
    scans |= _scan_all(source, own, references)

    ties = _settle_ties(source, scans)
    base_dtype = widest(tensor.dtype for tensor in base.tensors.values() if tensor.dtype in FLOATS)
    weights = {}
    for name, tensor in sorted(source.tensors.items()):
        if name not in ties:
            like_base = originals[name].dtype if name in originals else base_dtype
            weights[name] = Weight(
                dtype=like_base if source.adapter and tensor.dtype in FLOATS else tensor.dtype,
                shape=tensor.shape,
                base=inherited.get(name),
                lora=source.lora[name][0] if name in source.lora else None,
            )
    kept = {name: tensor for name, tensor in own.items() if name not in ties and not scans[name].unchanged}
    if not (kept or is_adapter(source.folder)):
        warn(f"{source.folder} does not differ from its base, so its vector is zero.")
    files = {name: describe_file(name, data) for name, data in source.files.items()}
    as_usual = not source.architecture.can_convert or source.architecture.converts(weights)
    manifest = Manifest(
        base=base.manifest.id,
        weights=weights,
        ties=ties,
        stored={name: scans[name].stored for name in kept},
        settings=source.architecture.settings,
        vocabulary=vocabulary_of(source.files, files),
        files=files,
        task=task,
        adapter=source.adapter,
        saved_as=source.architecture.saved_names(weights) if as_usual else {},
    )
    draft = Draft(manifest, source, kept, base)
    draft.cosine = 1 if source.adapter else _typical_cosine(scans)
    return draft


def _head_start(source: Checkpoint) -> dict[str, Tensor]:
    tensors = read_tensors(path) if (path := source.folder / HEAD_START).is_file() else {}
    if misfits := [n for n, t in tensors.items() if n not in source.tensors or t.shape != source.tensors[n].shape]:
        raise WeightsError(f"{path} has the tensor {some(misfits, 3)}, which the model beside it does not. Remove it.")
    return {f"{name}/start": tensor for name, tensor in tensors.items()}


def _scan_all(source: Checkpoint, tensors: Mapping[str, Tensor], references: Mapping[str, Tensor]) -> dict[str, Scan]:
    pairs = {(tensor, references.get(name)): name for name, tensor in reversed(list(tensors.items()))}
    scans = on_all_cores(lambda pair: scan(*pair, f"{pairs[pair]!r} of {source.folder}"), pairs)
    found = dict(zip(pairs, scans, strict=True))
    return {name: found[tensor, references.get(name)] for name, tensor in tensors.items()}


def _settle_ties(source: Checkpoint, scans: Mapping[str, Scan]) -> dict[str, str]:
    """The ties that hold in these weights, whatever the config says. The config is corrected if it can be."""
    claimed = {alias: first for alias, first in source.architecture.ties.items() if first in scans}
    holding = {
        alias: first
        for alias, first in claimed.items()
        if scans[alias].stored == scans[first].stored and not {alias, first} & source.lora.keys()
    }
    untied = {**source.config, "tie_word_embeddings": False}
    # In T5 the flag also switches off the scaling of the output, so there it has to stay.
    if holding != claimed and architecture_of(untied).settings == source.architecture.settings:
        source.set_config(untied)
    return {alias: first for alias, first in holding.items() if alias in source.architecture.ties}


def _check_shapes(source: Checkpoint, originals: Mapping[str, Tensor]) -> None:
    """Rows may be added, as for new tokens or labels. Any other difference means another model."""
    shapes = {name: (t.shape, originals[name].shape) for name, t in source.tensors.items() if name in originals}
    for name, (own, original) in shapes.items():
        if len(own) != len(original) or own[1:] != original[1:]:
            raise WeightsError(
                f"The tensor {name!r} has the shape {own} in {source.folder} and {original} in the base. "
                "Name the model that it was finetuned from."
            )


def _typical_cosine(scans: Mapping[str, Scan]) -> float:
    return median([s.cosine for s in scans.values() if s.cosine is not None and len(s.stored.shape) > 1] or [1])


class Drafts:
    """Checkpoints that are read where they lie, by id, in front of a registry's objects."""

    def __init__(self, behind: Objects | None = None) -> None:
        self.behind = behind
        self.held: dict[str, Draft] = {}
        self._bases: dict[Path, Draft] = {}

    def base_in(self, folder: Path) -> Draft:
        """The base in a folder, which is hashed the first time that it is asked for."""
        if folder not in self._bases:
            self._bases[folder] = draft_base(folder)
        return self.keep(self._bases[folder])

    def keep(self, draft: Draft) -> Draft:
        """Hold a draft, and return it."""
        return self.held.setdefault(draft.manifest.id, draft)

    def open(self, object_id: str) -> StoredModel:
        """A draft, or else the registry's object."""
        return self.behind.open(object_id) if self.behind and object_id not in self.held else self.held[object_id]

    def prefetch(self, object_ids: Iterable[str]) -> None:
        """Have the registry's objects at hand. Drafts already are."""
        if self.behind:
            self.behind.prefetch(object_id for object_id in object_ids if object_id not in self.held)
