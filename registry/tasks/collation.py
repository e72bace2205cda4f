"""Examples as the tensors of one pass. All that depends on their values is worked out here, on the host."""

from collections.abc import Sequence

import numpy as np
import torch

from registry.tasks.examples import Example
from registry.tasks.runner import IGNORED, Batch, Runner, grid
from registry.weights.tensor import Array


def fixed_width(tokens: int) -> int:
    """The next of a few lengths: 8, 16, the multiples of 32 up to 512, and then eight to each doubling."""
    step = 8 if tokens <= 16 else max(32, 1 << max((tokens - 1).bit_length() - 4, 0))
    return -(-tokens // step) * step


def cost(runner: Runner, example: Example, fixed: bool = False) -> int:
    """The positions that an example takes in a pass."""
    if runner.seq2seq and not runner.has_classifier:
        lengths = [len(example.source), len(example.target)]
    else:
        lengths = [example.length - 1 if runner.is_decoder else len(example.source)]
    return sum(map(fixed_width, lengths) if fixed else lengths)


def collated(runner: Runner, examples: Sequence[Example], fixed: bool = False) -> Batch:
    """A pass's tensors, on the CPU. With `fixed`, their shapes are among a few.

    Beside the model's inputs, a head gets its `targets`. Any other model gets the flat `places` that are scored, and
    the token that is the target at each, unless the examples have no targets.
    """

    def padded(rows: Sequence[Sequence[int]]) -> tuple[Array, Array]:
        width = max(map(len, rows))
        if fixed:
            limit = runner.head_tokens or runner.context_tokens or np.inf
            width = max(width, int(min(fixed_width(width), limit)))
        return grid(rows, width, runner.filler)

    ids, mask = padded([e.source + e.target[:-1] if runner.is_decoder else e.source for e in examples])
    if runner.is_decoder:
        runner.check_length(ids.shape[1])
    arrays = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
    if runner.has_classifier or not any(example.target for example in examples):
        arrays["targets"] = np.array([example.target for example in examples], np.int64)
        return _tensors(arrays)

    tokens = [example.target for example in examples]
    if runner.masked:
        scored = ids == runner.mask_token
    elif runner.seq2seq:
        arrays["decoder_input_ids"], scored = padded([[runner.decoder_start, *target[:-1]] for target in tokens])
    else:
        scored = mask & (np.arange(ids.shape[1]) >= np.array([[len(example.source) - 1] for example in examples]))
        for number, example in enumerate(examples):
            if example.earlier_answers:
                scored[number, np.array(example.earlier_answers) - 1] = True
                tokens[number] = [*(example.source[place] for place in example.earlier_answers), *example.target]
        if not runner.never_waits:
            del arrays["attention_mask"]  # Padding is on the right, where a causal model cannot see it.
    places = np.flatnonzero(scored)
    spare = min(1 << (len(places) - 1).bit_length(), scored.size) - len(places) if fixed else 0
    arrays["places"] = np.pad(places, (0, spare))
    arrays["targets"] = np.pad(np.concatenate(tokens, dtype=np.int64), (0, spare), constant_values=IGNORED)
    return _tensors(arrays)


def _tensors(arrays: dict[str, Array]) -> Batch:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
