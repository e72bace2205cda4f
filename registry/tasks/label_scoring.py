"""Which of some answers is likeliest, without scoring them all.

An answer is never likelier than its first token. So the favourite is scored in full, and then only those
answers whose first token alone beats it. The result is the exact maximum.
"""

import copy
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from registry.tasks.collation import collated
from registry.tasks.examples import Example
from registry.tasks.runner import Runner


def likelihoods(
    runner: Runner, sources: Sequence[list[int]], answers: Sequence[list[int]], prune: bool = False
) -> torch.Tensor:
    """Each answer's log-likelihood after each source, up to a term that is the same for all.

    The answers are distinct, and each ends in the end-of-text token.
    With `prune`, an answer that cannot be the likeliest gets minus infinity.
    """
    shared = list(commonprefix([answer[:-1] for answer in answers]))  # noqa: RUF071 - these are tokens, not paths
    tails = [answer[len(shared) :] for answer in answers]
    found = torch.zeros(len(sources), len(answers), device=runner.model.device)

    def in_full(batch: list[int]) -> None:
        for column, answer in enumerate(answers):
            examples = [Example(sources[number], answer) for number in batch]
            found[batch, column] = -runner.losses(runner.on_device(collated(runner, examples)))

    def work(batch: list[int]) -> None:
        state = _State(runner, [sources[number] for number in batch], shared)
        bounds = state.next_token[:, [tail[0] for tail in tails]]
        scores = torch.full_like(bounds, -torch.inf)
        pending = torch.nn.functional.one_hot(bounds.argmax(1), len(tails)).bool() | (not prune)
        while pending.any():
            for pairs in pending.nonzero().split(len(batch)):
                rows, columns = pairs.unbind(1)
                runner.select([batch[row] for row in rows.tolist()])
                scores[rows, columns] = bounds[rows, columns] + state.rest(rows, [tails[c] for c in columns.tolist()])
            bounds = bounds.masked_fill(pending, -torch.inf)
            pending = bounds > scores.max(1, keepdim=True).values
        found[batch] = scores

    # A CPU is saturated sooner, and smaller groups hold less padding.
    share = 0.5 if runner.model.device.type == "cpu" else 1
    runner.in_passes([len(source) for source in sources], work if runner.has_plain_cache else in_full, share)
    runner.check_finite(found.amax(1).isfinite().all())
    return found


class _State:
    """The model after it has read the sources and what all answers start with."""

    def __init__(self, runner: Runner, sources: Sequence[list[int]], shared: list[int]) -> None:
        self.runner = runner
        inputs: dict[str, Any]
        if runner.seq2seq:
            ids, self.mask = runner.padded(sources)
            fed, _ = runner.padded([[runner.decoder_start, *shared]] * len(sources))
            inputs = {"input_ids": ids, "decoder_input_ids": fed}
        else:
            fed, self.mask = runner.padded([source + shared for source in sources], left=True)
            runner.check_length(fed.shape[1])
            inputs = {"input_ids": fed, "position_ids": (self.mask.cumsum(1) - 1).clamp(min=0)}
        with runner.head_only_at():
            self.output = runner.model(**inputs, attention_mask=self.mask, use_cache=True)
        self.next_token = self.output.logits[0].float().log_softmax(-1)

    def rest(self, rows: torch.Tensor, tails: Sequence[list[int]]) -> torch.Tensor:
        """The log-likelihood of each tail after its first token, following the source in that row."""
        if max(map(len, tails)) == 1:
            return torch.zeros(len(tails), device=rows.device)
        fed, scored = self.runner.padded([tail[:-1] for tail in tails])
        targets, _ = self.runner.padded([tail[1:] for tail in tails])
        cache = copy.deepcopy(self.output.cache)
        mask = self.mask[rows]
        cache.reorder_cache(rows)
        inputs: dict[str, Any]
        if self.runner.seq2seq:
            inputs = {
                "encoder_outputs": BaseModelOutput(self.output.encoder_last_hidden_state[rows]),
                "decoder_input_ids": fed,
            }
        else:
            self.runner.check_length(mask.shape[1] + fed.shape[1])
            mask = torch.cat([mask, torch.ones_like(scored)], 1)
            inputs = {"input_ids": fed, "position_ids": (mask.cumsum(1) - 1)[:, -fed.shape[1] :]}
        places = scored.flatten().nonzero()[:, 0]
        logits = self.runner.logits_at(places, **inputs, attention_mask=mask, cache=cache, use_cache=True)
        losses = torch.nn.functional.cross_entropy(logits.float(), targets[scored], reduction="none")
        return -losses.new_zeros(scored.shape).masked_scatter(scored, losses).sum(1)
