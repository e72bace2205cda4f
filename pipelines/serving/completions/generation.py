"""One answer: its prompt, how each of its tokens is drawn, and where it stops."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from pipelines.serving.completions.requests import ChatRequest, CompletionRequest, TextRequest
from registry.errors import InputError
from registry.tasks.model import TaskModel
from registry.values.plan import Plan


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


Event: TypeAlias = Piece | Ending | Exception


class Generation:
    """One request. `emit` gets each piece as soon as no later token can change it, and last the ending or an error."""

    def __init__(self, request: CompletionRequest, plan: Plan, emit: Callable[[Event], None]) -> None:
        self.request = request
        self.plan = plan
        self.emit = emit
        self.cancelled = False
        self.has_ended = False
        self.source: list[int] = []
        self.written: list[int] = []
        self._unsent_tokens: list[Token] = []
        self._sent = 0
        self._stopped = False

    def prepare(self, model: TaskModel) -> None:
        """Tokenise the prompt, unless that is done, and refuse what the model cannot honour."""
        if self.source:
            return
        runner = model.runner
        runner.check_generative()
        source = self._source(model)
        self._most = self._most_tokens(model, len(source))
        self._tokenizer = runner.tokenizer
        self._ends = model.end_tokens
        self._context = [] if runner.seq2seq or isinstance(self.request, ChatRequest) else source[-4:]
        vocabulary = len(runner.model.get_output_embeddings().weight)
        if (token := max(self.request.logit_bias, default=0)) >= vocabulary:
            raise InputError(f"logit_bias: the model has no token {token}.")
        runner.check_tokens([source])
        self._rng = torch.Generator(runner.model.device)
        if self.request.seed is None:
            self._rng.seed()
        else:
            self._rng.manual_seed(self.request.seed)
        self.source = source

    def drawn(self, logits: torch.Tensor) -> torch.Tensor:
        """The next token, still on the device."""
        request = self.request
        if changes := self._logit_changes():
            tokens = torch.tensor(list(changes), device=logits.device)
            logits = logits.index_add(0, tokens, logits.new_tensor(list(changes.values())))
        if not request.temperature:
            return logits.argmax()
        scores = ((logits - logits.max()) / request.temperature).nan_to_num(0)[None]
        if request.top_k > 0:
            scores = TopKLogitsWarper(request.top_k)(None, scores)
        if request.top_p < 1:
            scores = TopPLogitsWarper(request.top_p)(None, scores)
        if request.min_p:
            scores = MinPLogitsWarper(request.min_p)(None, scores)
        return torch.multinomial(scores[0].softmax(0), 1, generator=self._rng)[0]

    def write(self, token: int, logits: torch.Tensor) -> None:
        """Add the token that was drawn from these logits."""
        if (count := self.request.alternatives) is not None and token not in self._ends:
            logprobs = logits.log_softmax(0)
            decode = self._tokenizer.decode
            values, others = (side.tolist() for side in logprobs.topk(min(count, len(logprobs))))
            best = [(decode([other]), value) for other, value in zip(others, values, strict=True)]
            self._unsent_tokens.append(Token(decode([token]), float(logprobs[token]), best))
        self.written.append(token)
        self._stopped = token in self._ends
        if self.request.stream or self.request.stops:
            self._send(is_last=False)
        if self._stopped or self.cancelled or len(self.written) == self._most:
            self._send(is_last=True)
            self.has_ended = True
            self.emit(Ending("stop" if self._stopped else "length", len(self.source), len(self.written)))

    def _source(self, model: TaskModel) -> list[int]:
        if isinstance(self.request, TextRequest):
            return model.runner.framed(model.runner.own_tokens([self.request.text])[0])
        assert isinstance(self.request, ChatRequest)
        turns = self.request.turns
        if template := model.template:
            return template.source(turns)
        if len(turns) > 1:
            raise InputError("This model has no chat template, so it takes one message from a user.")
        return model.sources([turns[0]["content"]])[0]

    def _most_tokens(self, model: TaskModel, read: int) -> int:
        runner = model.runner
        wanted = self.request.max_tokens
        if runner.seq2seq or not runner.context_tokens:
            most = wanted or model.spec.target_tokens
            runner.check_length(max(read, most))
            return most
        if read + (wanted or 1) > runner.context_tokens:
            raise InputError(
                f"The model takes {runner.context_tokens} tokens. The prompt has {read}, with {wanted or 1} to come."
            )
        return wanted or runner.context_tokens - read

    def _logit_changes(self) -> dict[int, float]:
        request = self.request
        changes = dict(request.logit_bias)
        if request.frequency_penalty or request.presence_penalty:
            for token, times in Counter(self.written).items():
                changes[token] = changes.get(token, 0) - request.frequency_penalty * times - request.presence_penalty
        return changes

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
        ids = [token for token in self.written if token not in self._ends]
        before, whole = self._tokenizer.batch_decode(
            [self._context, self._context + ids], skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return str(whole[len(before) :])
