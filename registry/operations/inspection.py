"""What `show` and `diff` say of vectors."""

import math
from typing import Any

from registry.store.objects import manifest_key
from registry.values.version import Version
from registry.weights.geometry import by_group, gram
from registry.weights.reader import ObjectReader


def describe(version: Version, objects: ObjectReader) -> dict[str, Any]:
    """A version with its size, storage and task."""
    fields = version.to_dict() | {"scores": version.origin.scores}
    if not version.keeps_weights and objects.store.size(manifest_key(version.vector)) is None:
        return fields | {"size": 0, "collected": True}
    manifest = objects.store.manifest(version.vector)
    return fields | {
        "size": manifest.blob.size if manifest.blob else 0,
        "collected": False,
        "storage": "lora" if manifest.adapter else "compact" if version.origin.compact_of else "dense",
        "codec": manifest.codec,
        "changed_tensors": sum(bool(w.lora) or name in manifest.stored for name, w in manifest.weights.items()),
        "tensors": len(manifest.weights),
        **(manifest.task.model_dump(mode="json") if manifest.task else {"kind": None}),
    }


def compare(first: Version, second: Version, objects: ObjectReader) -> dict[str, Any]:
    """The cosine, norms and distance of two vectors, whole and by group of layers."""
    objects.prefetch({first.base, first.vector, second.vector})
    groups = {}
    for group, products in by_group(gram([objects.open(first.vector), objects.open(second.vector)]), 2).items():
        (aa, ab), (_, bb) = products.tolist()
        groups[group] = {
            "cosine": max(-1.0, min(1.0, ab / math.sqrt(aa * bb))) if aa and bb else None,
            "norms": [math.sqrt(aa), math.sqrt(bb)],
            "distance": math.sqrt(max(aa + bb - 2 * ab, 0)),
        }
    return {"vectors": [first.vector, second.vector], **groups.pop("all"), "groups": groups}
