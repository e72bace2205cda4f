"""Inner products of vectors, from which their cosines, norms and distances follow."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from registry.errors import WeightsError
from registry.weights.reader import StoredModel, Verified
from registry.weights.tensor import FLOATS, Array, on_all_cores, product_chunk

_GROUPS = {
    "norm": r"norm|(^|\.)ln(_\w+)?\.",
    "attention": r"attention|attn",
    "embeddings": r"embed|shared|(^|\.)w[tp]e\.|lm_head|predictions\.decoder",
    "feed-forward": r"mlp|densereludense|feed_?forward|ffn|intermediate|\.output\.|\.fc\d",
}
_PIECE = 1 << 16


def group_of(name: str) -> str:
    """The group of layers that a tensor's name suggests."""
    return next((group for group, pattern in _GROUPS.items() if re.search(pattern, name.lower())), "other")


def gram(vectors: Sequence[StoredModel]) -> dict[str, Array]:
    """For each changed tensor, the matrix of ⟨τ_i, τ_j⟩. Each vector is read once.

    Only what was learnt counts. A tensor that was set anew before training, as a pooler is, is measured from that
    start. One that the base lacks, or has in another shape, has no delta and is left out.
    """
    if len({vector.manifest.base for vector in vectors}) > 1:
        raise WeightsError("Vectors of different bases cannot be compared.")
    changed: dict[str, dict[int, StoredModel]] = {}
    bases: dict[str, Verified] = {}
    for number, vector in enumerate(vectors):
        manifest = vector.manifest
        for name, weight in manifest.weights.items():
            is_learnt = weight.lora or (name in manifest.stored and not manifest.is_as_it_started(name))
            base = vector.base_tensor(name) if is_learnt else None
            if base and base.shape == weight.shape and weight.dtype in FLOATS:
                changed.setdefault(name, {})[number] = vector
                bases[name] = base
    matrices = {}
    with threadpool_limits(1, user_api="blas"):
        for name, members in sorted(changed.items()):
            models = list(members.values())
            if any(name in model.manifest.stored for model in models):
                products = sum(on_all_cores(partial(_dense, name, bases[name], models), bases[name].chunks))
            else:
                products = _factored(name, models)
            matrices[name] = np.zeros((len(vectors), len(vectors)))
            matrices[name][np.ix_(list(members), list(members))] = products
    return matrices


def by_group(matrices: Mapping[str, Array], size: int) -> dict[str, Array]:
    """The whole vector as `all`, then each group that changed."""
    groups = {"all": total(matrices.values(), size)}
    for group in sorted({group_of(name) for name in matrices}):
        groups[group] = total((matrix for name, matrix in matrices.items() if group_of(name) == group), size)
    return groups


def total(matrices: Iterable[Array], size: int) -> Array:
    """The sum of some matrices of inner products."""
    return sum(matrices, np.zeros((size, size)))


def cosines(products: Array) -> Array:
    """The cosines, from inner products. NaN where a vector is zero."""
    norms = np.sqrt(np.diag(products))
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray(np.clip(products / np.outer(norms, norms), -1, 1))


def _scaled(name: str, model: StoredModel) -> tuple[Array, Array] | None:
    if not (lora := model.manifest.weights[name].lora):
        return None
    left, right = model.factors(name)
    return left * np.float32(lora.scale), right


def _factored(name: str, models: Sequence[StoredModel]) -> Array:
    """⟨L_i·R_i, L_j·R_j⟩ is the sum of (L_iᵀ·L_j) ∘ (R_i·R_jᵀ), so no product is expanded."""
    pairs = [pair for model in models if (pair := _scaled(name, model))]
    left = np.concatenate([left for left, _ in pairs], axis=1, dtype=np.float64)
    right = np.concatenate([right for _, right in pairs], dtype=np.float64)
    starts = np.cumsum([0, *(len(right) for _, right in pairs[:-1])])
    return np.add.reduceat(np.add.reduceat((left.T @ left) * (right @ right.T), starts, axis=0), starts, axis=1)


def _dense(name: str, base: Verified, models: Sequence[StoredModel], index: int) -> Array:
    origin = base.chunk(index, "pivot").astype(np.float32, copy=False)
    deltas = np.zeros((len(models), len(origin)), np.float32)
    for row, model in zip(deltas, models, strict=True):
        if name in model.manifest.stored:
            start = model.start(name)
            own_origin = start.chunk(index, "start").astype(np.float32, copy=False) if start else origin
            np.subtract(model.tensor(name).chunk(index).astype(np.float32, copy=False), own_origin, out=row)
        if pair := _scaled(name, model):
            row += product_chunk(*pair, base.extent(index))
    pieces = (deltas[:, at : at + _PIECE] for at in range(0, len(origin), _PIECE))
    return total((piece @ piece.T for piece in pieces), len(models))
