"""LoRA terms that stay unmerged, with a weight for each row of a pass.

A linear layer is linear in its weights too, so `y = x·Wᵀ + Σ weight(row)·(x·Aᵀ)·Bᵀ`. The base is shared by all dates,
and since nothing is added to it, a 16-bit type blurs no delta.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from cachetools import LRUCache

from registry.values.manifest import Manifest
from registry.weights.device import free_bytes, to_device
from registry.weights.merge.layout import Part

_SHARE_OF_MEMORY = 1 / 8
_MOST_BYTES = 4 << 30
"""These two limit the vectors that stay on the device, and also the copies of them that rows have."""

Key = tuple[str, frozenset[str] | None]


class _Factors(NamedTuple):
    """`A` and the scaled `Bᵀ` of all layers side by side, with a row for each rank."""

    down: torch.Tensor
    up: torch.Tensor


class Mixer:
    """Adds the selected vectors' updates to the outputs of some of a model's layers.

    Rows that have few vectors among them share one stack of factors, and weigh its ranks differently. Otherwise each
    row has a stack of its own, so the work does not grow with the number of dates in a pass.
    """

    def __init__(self, model: Any, lead: Manifest, weights: Sequence[str]) -> None:
        self.weights = weights
        self._lead = lead
        self._layers = [model.get_submodule(name.removesuffix(".weight")) for name in weights]
        shapes = [
            layer.weight.shape[::-1] if isinstance(layer, torch.nn.Linear) else layer.weight.shape
            for layer in self._layers
        ]
        self._inputs = [shape[0] for shape in shapes]
        self._outputs = [shape[1] for shape in shapes]
        dtype = torch.float32 if model.device.type == "cpu" else model.dtype  # A CPU's small bf16 products are slow.
        self._scales = torch.empty(0, dtype=dtype, device=model.device)
        self._room = min(_MOST_BYTES, _SHARE_OF_MEMORY * free_bytes(model.device))
        self._kept = LRUCache[Key, _Factors](self._room, getsizeof=lambda own: own.down.nbytes + own.up.nbytes)
        self._stacks = self._new_stacks(0, 0)
        self._contents: dict[int, tuple[Key, ...]] = {}
        """The vectors that each stack holds."""
        self._selected: Sequence[Sequence[Part]] = ()
        self._views: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._hooks: list[Any] = []

    def select(self, rows: Sequence[Sequence[Part]]) -> None:
        """Choose the vectors for each row of the coming passes. A single entry is for all rows.

        Without any vector, the model is left as it was.
        """
        if all(row == rows[0] for row in rows):
            rows = rows[:1]
        if rows == self._selected:
            return
        self._selected = ()
        if not (self._layers and any(rows)):
            while self._hooks:
                self._hooks.pop().remove()
            return
        factors = {key: self._factors_of(part) for key, part in {_key(p): p for p in chain(*rows)}.items()}
        ranks = {key: len(own.down) for key, own in factors.items()}
        groups = [tuple(dict.fromkeys(map(_key, row))) for row in rows]
        rank = max(sum(ranks[key] for key in group) for group in groups)
        rank_bytes = (sum(self._inputs) + sum(self._outputs)) * self._scales.element_size()
        if sum(ranks.values()) <= 2 * rank or len(rows) * rank * rank_bytes > self._room:
            groups = [tuple(sorted(factors, key=lambda key: key[0]))]
            rank = sum(ranks.values())
        self._fill(groups, rank, factors)
        scales = np.zeros((len(rows), 1, rank), np.float32)
        for number, row in enumerate(rows):
            group = groups[number % len(groups)]
            starts = dict(zip(group, np.cumsum([0, *(ranks[key] for key in group)]), strict=False))
            for part in row:
                scales[number, 0, starts[_key(part)] :][: ranks[_key(part)]] += part.weight
        self._scales = to_device(torch.from_numpy(scales), self._scales.device).to(self._scales.dtype)
        self._hooks = self._hooks or [
            layer.register_forward_hook(partial(self._add, number)) for number, layer in enumerate(self._layers)
        ]
        self._selected = rows

    def _add(self, number: int, _: object, inputs: tuple[torch.Tensor], outputs: torch.Tensor) -> None:
        down, up = self._views[number]
        stacks, width, rank = down.shape
        given = inputs[0].reshape(stacks, -1, width)
        is_same_type = given.dtype == down.dtype == outputs.dtype
        small = torch.bmm(given if is_same_type else given.to(down.dtype), down)
        small.view(len(self._scales), -1, rank).mul_(self._scales)
        if is_same_type:
            outputs.view(stacks, -1, outputs.shape[-1]).baddbmm_(small, up)
        else:
            outputs += torch.bmm(small, up).view(outputs.shape)

    def _fill(self, groups: Sequence[tuple[Key, ...]], rank: int, factors: dict[Key, _Factors]) -> None:
        """Copy each group's factors into its stack, unless they are there. Ranks that are left over get no weight."""
        stacks, most_rank, _ = self._stacks.down.shape
        if len(groups) > stacks or rank > most_rank:
            self._views = []
            self._contents = {}
            self._stacks = self._new_stacks(0, 0)  # The old ones go first.
            self._stacks = self._new_stacks(len(groups), rank)
        for number, group in enumerate(groups):
            if self._contents.get(number) != group:
                for side, stack in enumerate(self._stacks):
                    parts = [factors[key][side] for key in group]
                    if parts:
                        torch.cat(parts, out=stack[number, : sum(map(len, parts))])
                self._contents[number] = group
        if not self._views or self._views[0][1].shape[:2] != (len(groups), rank):
            downs = self._stacks.down[: len(groups), :rank].transpose(1, 2).split(self._inputs, 1)
            self._views = list(zip(downs, self._stacks.up[: len(groups), :rank].split(self._outputs, 2), strict=True))

    def _new_stacks(self, count: int, rank: int) -> _Factors:
        return _Factors(*(self._scales.new_zeros(count, rank, sum(side)) for side in (self._inputs, self._outputs)))

    def _factors_of(self, part: Part) -> _Factors:
        """A vector's factors on the device. They are zero where it has no update, or one of a lower rank."""
        if (found := self._kept.get(_key(part))) is not None:
            return found
        pairs = [self._pair(part, name) for name in self.weights]
        rank = max(1, *(len(down) for down, _ in pairs))
        sides = [np.zeros((rank, sum(widths)), np.float32) for widths in (self._inputs, self._outputs)]
        for side, widths, factors in zip(sides, (self._inputs, self._outputs), zip(*pairs, strict=True), strict=True):
            for columns, factor in zip(np.split(side, np.cumsum(widths)[:-1], 1), factors, strict=True):
                columns[: len(factor)] = factor
        found = _Factors(*(torch.from_numpy(side).to(self._scales) for side in sides))
        with suppress(ValueError):  # It is larger than the cache.
            self._kept[_key(part)] = found
        return found

    def _pair(self, part: Part, name: str) -> tuple[Any, Any]:
        own = part.name_in_sum(name, self._lead.weights[name].base)
        if not (own and (lora := part.manifest.weights[own].lora)):
            return np.zeros((0, 1)), np.zeros((0, 1))
        left, right = part.model.factors(own)
        down, up = (right, left.T) if lora.module == "linear" else (left.T, right)
        return down, lora.scale * up


def _key(part: Part) -> Key:
    return part.manifest.id, part.only
