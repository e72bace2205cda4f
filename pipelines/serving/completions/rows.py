"""The state of answers that are written together. Rows are padded on the left, so any can join or leave."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from registry.tasks.runner import Runner


def can_join(runner: Runner) -> bool:
    """Whether a row's answer stays the same beside longer ones."""
    config = runner.model.config.get_text_config()
    if runner.seq2seq:
        return hasattr(config, "relative_attention_num_buckets")  # Other positions count the padding.
    scaling = str(getattr(config, "rope_parameters", ""))  # These two kinds follow the longest row.
    return runner.has_plain_cache and "dynamic" not in scaling and "longrope" not in scaling


class DecodedRows:
    """What a model has read of some rows. Unless it `can_join`, there is one."""

    def __init__(self, runner: Runner, sources: Sequence[list[int]], written: Sequence[list[int]]) -> None:
        self._is_padded = can_join(runner)
        self._cache: Any = None
        self._encoded: torch.Tensor | None = None
        self._source_mask: torch.Tensor | None = None
        if self._is_padded:  # A plain cache keeps all positions, also for layers that see only a window.
            self._cache = EncoderDecoderCache(DynamicCache(), DynamicCache()) if runner.seq2seq else DynamicCache()
        if runner.seq2seq:
            ids, self._source_mask = runner.padded(sources, left=True)
            self._encoded = runner.model.get_encoder()(input_ids=ids, attention_mask=self._source_mask)[0]
            forced = runner.model.generation_config.forced_bos_token_id
            sources = [[runner.decoder_start, *([] if forced is None else [forced])]] * len(sources)
        self._tokens = [[*source, *own] for source, own in zip(sources, written, strict=True)]
        self.logits = self._read(runner, self._tokens)
        """For each row, the logits of its next token."""

    def step(self, runner: Runner, tokens: Sequence[int]) -> None:
        """Read one more token for each row."""
        for own, token in zip(self._tokens, tokens, strict=True):
            own.append(token)
        self.logits = self._read(runner, self._tokens if self._cache is None else [[token] for token in tokens])

    def join(self, other: "DecodedRows") -> None:
        """Take other rows in, after these."""
        self._tokens += other._tokens
        self.logits = torch.cat([self.logits, other.logits])
        for own, theirs in zip(self._layers(), other._layers(), strict=True):
            own.keys = _stacked(own.keys, theirs.keys, -2)
            own.values = _stacked(own.values, theirs.values, -2)
        if self._encoded is not None:
            self._encoded = _stacked(self._encoded, other._encoded, -2)
            self._source_mask = _stacked(self._source_mask, other._source_mask, -1)

    def keep(self, rows: Sequence[int]) -> None:
        """Go on with only these rows, in this order, and without the padding that they all have."""
        self._tokens = [self._tokens[row] for row in rows]
        index = torch.tensor(rows, device=self.logits.device)
        self.logits = self.logits[index]
        self._cache.reorder_cache(index)
        width = max(map(len, self._tokens))
        for layer in getattr(self._cache, "self_attention_cache", self._cache).layers:
            layer.keys = layer.keys[..., -width:, :]
            layer.values = layer.values[..., -width:, :]
        if self._encoded is not None and self._source_mask is not None:
            self._encoded = self._encoded[index]
            self._source_mask = self._source_mask[index]

    def _layers(self) -> Iterable[Any]:
        if self._encoded is None:
            return list(self._cache.layers)
        return [*self._cache.self_attention_cache.layers, *self._cache.cross_attention_cache.layers]

    def _read(self, runner: Runner, new: Sequence[list[int]]) -> torch.Tensor:
        ids, _ = runner.padded(new, left=True)
        inputs: dict[str, Any] = {"input_ids": ids}
        lengths = list(map(len, self._tokens))
        if min(lengths) < max(lengths):
            positions = torch.arange(-max(lengths), 0) + torch.tensor(lengths)[:, None]
            inputs |= runner.on_device({"attention_mask": positions >= 0})
            if not runner.seq2seq:
                inputs |= runner.on_device({"position_ids": positions[:, -ids.shape[1] :].clamp(min=0)})
        if runner.seq2seq:
            inputs = {f"decoder_{name}": value for name, value in inputs.items()}
            inputs |= {"encoder_outputs": BaseModelOutput(self._encoded), "attention_mask": self._source_mask}
        with runner.head_only_at():
            output = runner.model(**inputs, cache=self._cache, use_cache=True)
        self._cache = output.get("cache")
        logits: torch.Tensor = output.logits[0].float()
        return logits


def _stacked(first: Any, second: Any, axis: int) -> torch.Tensor:
    """Two tensors one above the other, the shorter padded at the start of an axis that is counted from the last."""
    width = max(first.shape[axis], second.shape[axis])
    return torch.cat([pad(own, (0, 0) * (-axis - 1) + (width - own.shape[axis], 0)) for own in (first, second)])
