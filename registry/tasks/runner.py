"""Token-level work that is the same for every task, on encoder-decoder and decoder-only models alike."""

import inspect
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from itertools import takewhile
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from registry.data.tables.fields import COLUMN_BREAK
from registry.data.tables.messages import pattern_of
from registry.errors import InputError, not_finite
from registry.tasks.attention import without_reading_masks
from registry.tasks.cutting import CHARACTERS_PER_TOKEN, TOKENS_PER_PASS, batches, with_shared_room
from registry.tasks.examples import GREEDY
from registry.weights.device import free_bytes, to_device
from registry.weights.tensor import Array

Batch: TypeAlias = dict[str, torch.Tensor]
IGNORED = -100
"""A target that counts for nothing."""
LOGITS_AT_ONCE = 1 << 27
"""A loss takes at most this many logits at a time: with their gradients, 2 GiB."""
_INPUTS = ("input_ids", "attention_mask", "decoder_input_ids")
_READ_THE_FIRST_TOKEN = ("bert", "roberta", "xlm-roberta", "camembert", "electra")


class Runner:
    """A model with its tokenizer, and the batched passes that tasks are built from."""

    def __init__(
        self, model: Any, tokenizer: Any, forward: Callable[..., Any] | None = None, is_whole: bool = True
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self._forward = forward or model  # In distributed training, the model with its wrapper.
        self.seq2seq = bool(model.config.is_encoder_decoder)
        self.has_classifier = type(model).__name__.endswith("ForSequenceClassification")
        self.masked = type(model).__name__.endswith("ForMaskedLM")
        self.is_decoder = not (self.seq2seq or self.has_classifier or self.masked)
        self.never_waits = model.device.type != "cpu"
        """Whether a pass spends some work so that the host need not read from the device."""
        self.select: Callable[[Sequence[int]], None] = lambda _: None
        """Told before each pass which of the texts its rows are, for a model whose rows have their own weights."""
        self._can_chunk = is_whole  # With several processes, the output layer works only inside a forward pass.

    @cached_property
    def tokens_per_pass(self) -> int:
        """How many tokens are scored at once. On a GPU that grows with the free memory; on a CPU more gain nothing."""
        free = free_bytes(self.model.device) if self.model.device.type == "cuda" else 0
        return TOKENS_PER_PASS * min(max(free >> 31, 1), 32)

    def in_passes(
        self,
        lengths: Sequence[int],
        work: Callable[[list[int]], None],
        share: float = 1,
        among: Sequence[int] | None = None,
    ) -> None:
        """Call `work` on groups of positions that fit the device, or of those `among` some. Running out halves them."""
        waiting = list(range(len(lengths)) if among is None else among)
        while waiting:
            done: set[int] = set()
            try:
                for group in batches([lengths[number] for number in waiting], int(share * self.tokens_per_pass)):
                    batch = [waiting[place] for place in group]
                    self.select(batch)
                    work(batch)
                    done.update(batch)
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise InputError(
                        f"One text does not fit the memory of {self.model.device}. Cut it shorter."
                    ) from None
                self.tokens_per_pass //= 2
            waiting = [number for number in waiting if number not in done]

    def tokens(
        self, texts: Sequence[str], most: int | None = None, prompt: str = "", from_the_end: bool = False
    ) -> list[list[int]]:
        """Each text's tokens after those of a prompt, without special ones, and at most this many.

        A special token in the prompt is one. In a user's text it is only text.
        """
        part = slice(-most, None) if most and from_the_end else slice(most)
        size = most and most * CHARACTERS_PER_TOKEN
        texts = [text.replace(COLUMN_BREAK, "\n") for text in texts]
        cut = [text[-size:] if size and from_the_end else text[:size] for text in texts]
        encoded = self.own_tokens([prompt + text for text in cut])
        for number in (n for n, text in enumerate(cut) if self._special and self._special.search(text)):
            plain = self.tokenizer(cut[number], add_special_tokens=False, split_special_tokens=True, verbose=False)
            ids = [self.tokenizer.unk_token_id if token in self._ends else token for token in plain.input_ids]
            encoded[number] = self.own_tokens([prompt])[0] + [token for token in ids if token is not None]
        self.check_tokens(encoded)
        return [ids[part] for ids in encoded]

    def check_tokens(self, encoded: Sequence[Sequence[int]]) -> None:
        """Refuse a token that the model has no embedding for."""
        if (largest := max(map(max, filter(None, encoded)), default=0)) >= self._vocabulary:
            if largest >= len(self.tokenizer):
                raise InputError(f"There is no token {largest}: the model has {self._vocabulary}.")
            raise InputError(
                f"The tokenizer gives the token {self.tokenizer.convert_ids_to_tokens(largest)!r}, which the model's "
                f"{self._vocabulary} embeddings lack. Save the model with the tokenizer that it was trained with."
            )

    def own_tokens(self, texts: Sequence[str]) -> list[list[int]]:
        """The tokens of a task's own words, such as its prompt, which may spell out special ones."""
        return list(self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]) if texts else []

    @cached_property
    def _special(self) -> re.Pattern[str] | None:
        return pattern_of(set(self.tokenizer.all_special_tokens) - {self.tokenizer.unk_token})

    @cached_property
    def _ends(self) -> set[int]:
        """The end and padding tokens, which some vocabularies have as ordinary words too."""
        return {self.tokenizer.eos_token_id, self.tokenizer.pad_token_id} - {None}

    @cached_property
    def _vocabulary(self) -> int:
        """The number of embeddings. On a GPU, an id beyond it would leave the device unusable."""
        return int(getattr(self.model.get_input_embeddings(), "num_embeddings", 1 << 62))

    def sources(self, prompt: str, texts: Sequence[str], most: int) -> list[list[int]]:
        """Each text as the model's input.

        The prompt goes before the text, or around it where it holds `{text}`. Only the text is cut.
        """
        before, marked, after = prompt.partition("{text}")
        if not marked and not self.seq2seq and not self.has_classifier:
            after = "\n"
        ending = self.own_tokens([after])[0]
        from_the_end = self.has_classifier and not before and self.tokenizer.truncation_side == "left"
        room = most - len(self.framed(ending))
        room_for_text = room - len(self.own_tokens([before])[0])
        if room_for_text <= 0:
            raise InputError(f"The prompt {prompt!r:.80} leaves none of the {most} input tokens for the text.")
        texts = [with_shared_room(text, room_for_text, lambda part: len(self.tokens([part])[0])) for text in texts]
        return [self.framed(ids + ending) for ids in self.tokens(texts, room, before, from_the_end)]

    def targets(self, prompt: str, answers: Sequence[str], most: int | None = None) -> list[list[int]]:
        """Each answer as the tokens to give, up to the end-of-text token."""
        follows_a_word = not self.seq2seq and "{text}" in prompt and not prompt[-1].isspace()
        spelled = [" " + answer if follows_a_word else answer for answer in answers]
        if self.tokenizer.eos_token_id is None:
            raise InputError("The tokenizer has no end-of-text token, so the model cannot end an answer.")
        opening = self._frame[0] if self.seq2seq else []
        return [[*opening, *ids, self.tokenizer.eos_token_id][:most] for ids in self.tokens(spelled, most)]

    def framed(self, ids: list[int]) -> list[int]:
        """Add the tokenizer's special tokens. A decoder's input stays open at the end, and is never empty."""
        opening, closing = self._frame
        if not self.is_decoder:
            return opening + ids + closing
        start = self.tokenizer.bos_token_id
        return opening + ids or [self.tokenizer.eos_token_id if start is None else start]

    def losses(self, batch: Batch) -> torch.Tensor:
        """Each row's negative log-likelihood at its scored places. Gradients flow if they are enabled."""
        with self._unread_masks():
            losses = self._token_losses(batch["places"], batch["targets"], _inputs_in(batch))
        shape = batch.get("decoder_input_ids", batch["input_ids"]).shape
        return losses.new_zeros(shape.numel()).index_add(0, batch["places"], losses).view(shape).sum(1)

    def _token_losses(self, places: torch.Tensor, targets: torch.Tensor, inputs: Batch) -> torch.Tensor:
        """With a large vocabulary, the logits come a chunk at a time, and again for their gradients."""
        output_layer = self.model.get_output_embeddings()
        size = max(LOGITS_AT_ONCE // self._vocabulary, 1)
        if len(places) <= size or not self._can_chunk:
            return _cross_entropy(self.logits_at(places, **inputs), targets)
        states: list[torch.Tensor] = []
        outputs: list[tuple[torch.Tensor, int]] = []

        def keep_states(given: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
            states.append(given[0].flatten(0, -2).index_select(0, places))
            return (states[0][None, :1],)

        with _changing_inputs(output_layer, keep_states), _noting_outputs(output_layer, outputs):
            logits = self._outputs(inputs).logits
        if logits is not outputs[0][0] or logits._version != outputs[0][1]:  # The model caps or scales its logits.
            self._can_chunk = False
            return self._token_losses(places, targets, inputs)

        def chunk_losses(states: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            return _cross_entropy(output_layer(states), targets)

        chunks = zip(states[0].split(size), targets.split(size), strict=True)
        return torch.cat([checkpoint(chunk_losses, *c, use_reentrant=False, preserve_rng_state=False) for c in chunks])

    @cached_property
    def head_tokens(self) -> int | None:
        """The longest input that an encoder takes, if it has a limit."""
        positions = getattr(self.model.config, "max_position_embeddings", None)
        if not (positions and (self.has_classifier or self.masked)):
            return None
        # RoBERTa counts its positions from after the padding token's.
        table = getattr(getattr(self.model.base_model, "embeddings", None), "position_embeddings", None)
        padding = getattr(table, "padding_idx", None)
        return int(positions if padding is None else positions - padding - 1)

    def logits_at(self, places: torch.Tensor, **inputs: Any) -> torch.Tensor:
        """The logits at some flat positions alone."""
        with self.head_only_at(places):
            logits: torch.Tensor = self._outputs(inputs).logits[0]
        return logits

    def _outputs(self, inputs: dict[str, Any]) -> Any:
        return self._forward(**({} if self.masked else {"use_cache": False}) | inputs)

    def head_only_at(self, places: torch.Tensor | None = None) -> AbstractContextManager[object]:
        """Compute logits only at some flat positions, or else at each row's last.

        The output layer is the largest in a small model, so it is spared padding and prompts.
        """
        if not self.masked:
            self.check_generative()

        def chosen(inputs: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
            states = inputs[0][:, -1] if places is None else inputs[0].flatten(0, -2).index_select(0, places)
            return (states[None],)

        return _changing_inputs(self.model.get_output_embeddings(), chosen)

    def generate(self, sources: Sequence[list[int]], most: int, ends: Collection[int]) -> list[list[int]]:
        """A greedy continuation of each source, up to and with one of the tokens that end it, or `most` tokens."""
        context = None if self.seq2seq else self.context_tokens
        self.check_tokens(sources)
        by_room = defaultdict[int, list[int]](list)
        for number, source in enumerate(sources):
            self.check_length(len(source) + (0 if self.seq2seq else 1))
            by_room[min(most, context - len(source)) if context else most].append(number)
        answers: list[list[int]] = [[] for _ in sources]

        def work(room: int, batch: list[int]) -> None:
            ids, mask = self.padded([sources[number] for number in batch], left=not self.seq2seq)
            peaks: list[torch.Tensor] = []

            def noting_peaks(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
                peaks.append(scores.amax())
                return scores

            output = self.model.generate(
                logits_processor=[noting_peaks],
                input_ids=ids,
                attention_mask=mask,
                max_new_tokens=room,
                pad_token_id=self.filler,
                eos_token_id=sorted(ends) or None,
                **GREEDY,
            )
            self.check_finite(torch.stack(peaks).isfinite().all())
            for number, made in zip(batch, output[:, 1 if self.seq2seq else ids.shape[1] :].tolist(), strict=True):
                answer = list(takewhile(lambda token: token not in ends, made[:room]))  # Some devices stop a step late.
                if len(answer) == room < most:
                    raise InputError(
                        f"The model takes {context} tokens, and a text of {len(sources[number])} leaves too few for "
                        "its answer. Shorten the text, or lower the task's `input_tokens` or `target_tokens`."
                    )
                answers[number] = made[: min(len(answer) + 1, room)]

        for room, numbers in by_room.items():
            self.in_passes([len(source) + room for source in sources], partial(work, room), share=2, among=numbers)
        return answers

    def padded(self, rows: Sequence[Sequence[int]], left: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        """Token ids on the device, and where they are real."""
        ids, mask = grid(rows, max(map(len, rows)), self.filler, left)
        return to_device(torch.from_numpy(ids), self.model.device), to_device(torch.from_numpy(mask), self.model.device)

    def on_device(self, batch: Batch) -> Batch:
        """A batch on the model's device."""
        return {name: to_device(tensor, self.model.device) for name, tensor in batch.items()}

    @property
    def context_tokens(self) -> int | None:
        """The most tokens that the model takes, if it has a limit."""
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None)

    def check_length(self, tokens: int) -> None:
        """Refuse an input that is longer than the model takes."""
        if tokens > (limit := self.context_tokens or tokens):
            raise InputError(
                f"An example has {tokens} tokens and the model takes {limit}. Lower the task's input_tokens."
            )

    @property
    def mask_token(self) -> int:
        """What stands for a hidden token."""
        if self.tokenizer.mask_token_id is None:
            raise InputError(
                "The base is an encoder, which can classify but not do lm unless its tokenizer has a mask token."
            )
        return int(self.tokenizer.mask_token_id)

    @cached_property
    def decoder_start(self) -> int:
        """The token that an encoder-decoder's answer starts from, as `generate` chooses it."""
        settings = (self.model.generation_config, self.model.config)
        names = ("decoder_start_token_id", "bos_token_id")
        options = (getattr(each, name, None) for name in names for each in settings)
        return next((int(option) for option in options if option is not None), self.filler)

    @cached_property
    def filler(self) -> int:
        """The token that pads a batch."""
        options = (
            getattr(self.model.config, "pad_token_id", None),
            self.tokenizer.pad_token_id,
            self.tokenizer.eos_token_id,
        )
        return next((int(option) for option in options if option is not None), 0)

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        whole = self.tokenizer("a")["input_ids"]
        (body,) = self.tokens(["a"])
        start = next(at for at in range(len(whole) + 1) if whole[at : at + len(body)] == body)
        return whole[:start], whole[start + len(body) :]

    def head(self, batch: Batch) -> torch.Tensor:
        """The logits of a classification head, in one pass."""
        with self.only_the_first_token(), self._unread_masks():
            logits: torch.Tensor = self._forward(**_inputs_in(batch)).logits
        return logits

    def _unread_masks(self) -> AbstractContextManager[object]:
        return without_reading_masks() if self.never_waits else nullcontext()

    def only_the_first_token(self) -> AbstractContextManager[object]:
        """A context that skips, after the last attention, the tokens that a first-token head does not read."""
        # In training mode the layer may be computed again for its gradients, when the hook is gone.
        if self.model.config.model_type not in _READ_THE_FIRST_TOKEN or self.model.training:
            return nullcontext()
        rest: torch.nn.Module = self.model.base_model.encoder.layer[-1].attention.output
        return _changing_inputs(rest, lambda inputs: tuple(part[:, :1] for part in inputs))

    @cached_property
    def has_plain_cache(self) -> bool:
        """Whether the model keeps only keys and values. Mamba's recurrent state cannot be padded or branched."""
        layers = getattr(self.model.config.get_text_config(), "layer_types", None) or ()
        positions = "position_ids" in inspect.signature(self.model.forward).parameters
        return self.seq2seq or (positions and set(layers) <= {"full_attention", "sliding_attention"})

    def check_finite(self, is_finite: object) -> None:
        """Refuse to answer from numbers that are not finite."""
        if not is_finite:
            raise not_finite(self.model.dtype)

    def check_generative(self) -> None:
        """Refuse a model that produces no text."""
        if not self.model.can_generate():
            raise InputError(f"A {type(self.model).__name__} produces no text. Use `.model` and `.tokenizer` directly.")


def _changing_inputs(module: torch.nn.Module, change: Callable[[Any], Any]) -> AbstractContextManager[object]:
    """A context in which a module's inputs are changed, but not for other threads that share the model."""
    owner = threading.get_ident()
    return module.register_forward_pre_hook(
        lambda _, inputs: change(inputs) if threading.get_ident() == owner else None
    )


@contextmanager
def _noting_outputs(module: torch.nn.Module, notes: list[tuple[torch.Tensor, int]]) -> Iterator[None]:
    """A context in which this thread's outputs of a module are noted, each with its count of writes."""
    owner = threading.get_ident()

    def note(_: object, __: object, output: torch.Tensor) -> None:
        if threading.get_ident() == owner:
            notes.append((output, output._version))

    with module.register_forward_hook(note):
        yield


def _inputs_in(batch: Batch) -> Batch:
    return {name: batch[name] for name in _INPUTS if name in batch}


def _cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return cross_entropy(logits.float(), targets, ignore_index=IGNORED, reduction="none")


def grid(rows: Sequence[Sequence[int]], width: int, filler: int, left: bool = False) -> tuple[Array, Array]:
    """Rows of tokens padded to one width, and where they are real."""
    ids = np.full((len(rows), width), filler, np.int64)
    mask = np.zeros(ids.shape, bool)
    for number, row in enumerate(rows):
        own = slice(width - len(row), width) if left else slice(len(row))
        ids[number, own] = row
        mask[number, own] = True
    return ids, mask
