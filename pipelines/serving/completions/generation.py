"""Write one answer, a token at a time."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from pipelines.serving.completions.requests import ChatRequest, CompletionRequest, TextRequest
from registry.errors import InputError
from registry.tasks.examples import GREEDY
from registry.tasks.model import TaskModel, inferring


class Token(NamedTuple):
    """A token's text and log-probability, and the same of the likeliest ones at its place."""

    text: str
    logprob: float
    alternatives: Sequence[tuple[str, float]]


class Piece(NamedTuple):
    """The next part of an answer."""

    text: str
    tokens: Sequence[Token]
    """Empty unless log-probabilities were asked for."""


class Ending(NamedTuple):
    """Why an answer ended, and the tokens that were read and written."""

    reason: str
    read: int
    written: int


@dataclass
class Generation:
    """One request on a loaded model. `emit` gets each piece as soon as no later token can change it."""

    model: TaskModel
    request: CompletionRequest
    emit: Callable[[Piece], None]
    cancelled: threading.Event
    _ids: list[int] = field(default_factory=list)
    _unsent_tokens: list[Token] = field(default_factory=list)
    _sent: int = 0
    _stopped: bool = False

    def run(self) -> Ending:
        """Write the answer to its end, or until it is cancelled."""
        runner = self.model.runner
        runner.check_generative()
        source = self._source()
        most = self._most_tokens(len(source))
        self._ends = self.model.end_tokens
        self._context = [] if runner.seq2seq or isinstance(self.request, ChatRequest) else source[-4:]
        self._rng = torch.Generator()
        if self.request.seed is None:
            self._rng.seed()
        else:
            self._rng.manual_seed(self.request.seed)
        ids, mask = runner.padded([source])
        with inferring():
            runner.model.generate(
                input_ids=ids,
                attention_mask=mask,
                max_new_tokens=most,
                pad_token_id=runner.filler,
                logits_processor=[self._choose],
                stopping_criteria=[self._is_done],
                **GREEDY,
            )
        self._send(is_last=True)
        return Ending("stop" if self._stopped else "length", len(source), len(self._ids))

    def _source(self) -> list[int]:
        model = self.model
        if isinstance(self.request, TextRequest):
            return model.runner.framed(model.runner.own_tokens([self.request.text])[0])
        assert isinstance(self.request, ChatRequest)
        turns = self.request.turns
        if template := model.template:
            return template.source(turns)
        if len(turns) > 1:
            raise InputError("This model has no chat template, so it takes one message from a user.")
        return model.sources([turns[0]["content"]])[0]

    def _most_tokens(self, read: int) -> int:
        runner = self.model.runner
        wanted = self.request.max_tokens
        if runner.seq2seq or not runner.context_tokens:
            return wanted or self.model.spec.target_tokens
        if read + (wanted or 1) > runner.context_tokens:
            raise InputError(
                f"The model takes {runner.context_tokens} tokens. The prompt has {read}, with {wanted or 1} to come."
            )
        return wanted or runner.context_tokens - read

    def _choose(self, _: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """Draw the next token, and leave `generate` no other."""
        own = logits[0].float().cpu()
        token = self._drawn(own.clone())
        if (count := self.request.alternatives) is not None and token not in self._ends:
            logprobs = own.log_softmax(0)
            decode = self.model.runner.tokenizer.decode
            best = [(decode([other]), float(logprobs[other])) for other in logprobs.topk(count).indices.tolist()]
            self._unsent_tokens.append(Token(decode([token]), float(logprobs[token]), best))
        self._ids.append(token)
        self._stopped = token in self._ends
        self._send(is_last=False)
        forced = torch.full_like(logits, -torch.inf)
        forced[0, token] = 0
        return forced

    def _drawn(self, logits: torch.Tensor) -> int:
        request = self.request
        for token, bias in request.logit_bias.items():
            if token >= len(logits):
                raise InputError(f"logit_bias: the model has no token {token}.")
            logits[token] += bias
        times = torch.tensor(self._ids, dtype=torch.long).bincount(minlength=len(logits))
        logits -= request.frequency_penalty * times + request.presence_penalty * times.clamp(max=1)
        if not request.temperature:
            return int(logits.argmax())
        scores = ((logits - logits.max()) / request.temperature).nan_to_num(0)[None]
        if request.top_k > 0:
            scores = TopKLogitsWarper(request.top_k)(None, scores)
        if request.top_p < 1:
            scores = TopPLogitsWarper(request.top_p)(None, scores)
        if request.min_p:
            scores = MinPLogitsWarper(request.min_p)(None, scores)
        return int(torch.multinomial(scores.softmax(1), 1, generator=self._rng))

    def _is_done(self, ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.tensor([self._stopped or self.cancelled.is_set()], device=ids.device)

    def _send(self, is_last: bool) -> None:
        text = self._text()
        stops = self.request.stops
        if found := [text.index(stop) for stop in stops if stop in text]:
            text = text[: min(found)]
            self._stopped = True
        elif not is_last:
            # Half a character, or what may become a stop, waits for the next token.
            text = text.rstrip("\ufffd")
            begun = (size for stop in stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
            text = text[: len(text) - max(begun, default=0)]
        if len(text) > self._sent or (is_last and self._unsent_tokens):
            self.emit(Piece(text[self._sent :], self._unsent_tokens))
            self._sent = len(text)
            self._unsent_tokens = []

    def _text(self) -> str:
        """The answer so far. It is decoded after a prompt's last tokens, so that it keeps its first space."""
        ids = [token for token in self._ids if token not in self._ends]
        before, whole = self.model.runner.tokenizer.batch_decode(
            [self._context, self._context + ids], skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return str(whole[len(before) :])
