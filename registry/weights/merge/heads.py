"""Classification heads that have the same labels in another order."""

import re
from collections.abc import Sequence

from registry.values.documents import digest
from registry.values.manifest import Manifest
from registry.weights.reader import Verified
from registry.weights.tensor import Array

_OUTPUT = re.compile(
    r"(?!.*\.(layers?|h|block)\.\d+\.)(.*\.)?(classifier(\.\w+)?|score|out_proj|logits_proj)\.(weight|bias)"
)


def output_tensors(manifest: Manifest) -> list[str]:
    """The weight and the bias that have a row for each label."""
    rows = (len(manifest.head_labels),)
    found = [name for name, weight in manifest.weights.items() if _OUTPUT.fullmatch(name) and weight.shape[:1] == rows]
    return [name for name in found if ".dense." not in name]


class Reordered(Verified):
    """A tensor with its rows in another order."""

    def __init__(self, inner: Verified, order: Sequence[int]) -> None:
        self.dtype, self.shape, self._whole, self._order = inner.dtype, inner.shape, inner, list(order)
        self.stored = inner.stored.model_copy(update={"sha256": digest([inner.stored.sha256, self._order])})

    def chunk(self, index: int, slot: str = "read") -> Array:
        return self._whole.whole()[self._order].reshape(-1)[self.extent(index)]

    def check_hash(self) -> None:
        self._whole.check_hash()
