"""One answer: its prompt, how each of its tokens is drawn, and where it stops."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from pipelines.serving.completions.requests import ChatRequest, CompletionRequest, TextRequest
from registry.errors import InputError
from registry.tasks.model import TaskModel
from registry.tasks.replies import ChatAnswer, ReplyReader
from registry.values.period import Period
from registry.values.plan import Plan

_WITHOUT_A_LIMIT = 2048
"""The most tokens for a model that has no limit of its own, such as T5. Its memory grows with their square."""


class Token(NamedTuple):
    """A token's text and log-probability, and the same of the likeliest ones at its place."""

    text: str
    logprob: float | None
    """None for the first of a prompt."""
    alternatives: Sequence[tuple[str, float]]


class Piece(NamedTuple):
    """The next part of an answer."""

    text: str
    tokens: Sequence[Token]
    """Empty unless log-probabilities were asked for."""
    reasoning: str = ""
    calls: Sequence[dict[str, Any]] = ()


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
        self._reader: ReplyReader | None = None
        self._reasoning_sent = 0
        self._has_called = False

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
        if isinstance(self.request, TextRequest) and self.request.echo:
            self._echo(model, self.request)

    def _echo(self, model: TaskModel, request: TextRequest) -> None:
        """Send the prompt, with the log-probability of each of its tokens if those are wanted."""
        runner = model.runner
        if runner.seq2seq:
            raise InputError("echo: an encoder-decoder model does not go on from its prompt.")
        tokens = [] if request.logprobs is None else [Token(self._tokenizer.decode(self.source[:1]), None, ())]
        if tokens and len(self.source) > 1:
            runner.select([0])
            ids, _ = runner.padded([self.source])
            every = runner.logits_at(torch.arange(len(self.source) - 1, device=ids.device), input_ids=ids)
            runner.check_finite(every.amax().isfinite())
            tokens += map(self._token, self.source[1:], every)
        self.emit(
            Piece(request.prompt if isinstance(request.prompt, str) else self._tokenizer.decode(self.source), tokens)
        )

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
        # A client that scores a prompt drops the last entry, so with `echo` an end token has one too.
        is_shown = token not in self._ends or getattr(self.request, "echo", False)
        if self._most and self.request.alternatives is not None and is_shown:
            self._unsent_tokens.append(self._token(token, logits))
        self.written += [token] if self._most else []
        self._stopped = token in self.written[-1:] and token in self._ends
        if self.request.stream or self.request.stops:
            self._send(is_last=False)
        if self._stopped or self.cancelled or len(self.written) == self._most:
            self._send(is_last=True)
            self.has_ended = True
            reason = "length" if not self._stopped else "tool_calls" if self._has_called else "stop"
            self.emit(Ending(reason, len(self.source), len(self.written)))

    def _token(self, token: int, logits: torch.Tensor) -> Token:
        logprobs = logits.float().log_softmax(0)
        decode = self._tokenizer.decode
        values, others = (side.tolist() for side in logprobs.topk(min(self.request.alternatives or 0, len(logprobs))))
        best = [(decode([other]), value) for other, value in zip(others, values, strict=True)]
        return Token(decode([token]), float(logprobs[token]), best)

    def _source(self, model: TaskModel) -> list[int]:
        if isinstance(self.request, TextRequest):
            prompt = self.request.prompt
            return model.runner.framed(model.runner.own_tokens([prompt])[0]) if isinstance(prompt, str) else prompt
        assert isinstance(self.request, ChatRequest)
        turns = self.request.turns
        if template := model.template:
            source = template.source([turns[0] | {"today": str(Period.parse(self.plan.period).start)}, *turns[1:]])
            self._reader = template.reader(source, turns)
            return source
        if len(turns) > 1 or "tools" in turns[0]:
            raise InputError("This model has no chat template, so it takes one message from a user, and no tools.")
        return model.sources([turns[0]["content"]])[0]

    def _most_tokens(self, model: TaskModel, read: int) -> int:
        runner = model.runner
        wanted = self.request.max_tokens
        if runner.seq2seq or not runner.context_tokens:
            most = model.spec.target_tokens if wanted is None else wanted
            trained = max(model.most_tokens, model.spec.target_tokens)
            if max(read, most) > (limit := runner.context_tokens or max(trained, _WITHOUT_A_LIMIT)):
                raise InputError(f"The model takes {limit} tokens. The prompt has {read}, with {most} to come.")
            return most
        if read + (1 if wanted is None else wanted) > runner.context_tokens:
            raise InputError(
                f"The model takes {runner.context_tokens} tokens. The prompt has {read}, with {wanted or 1} to come."
            )
        return runner.context_tokens - read if wanted is None else wanted

    def _logit_changes(self) -> dict[int, float]:
        request = self.request
        changes = dict(request.logit_bias)
        if request.frequency_penalty or request.presence_penalty:
            for token, times in Counter(self.written).items():
                changes[token] = changes.get(token, 0) - request.frequency_penalty * times - request.presence_penalty
        return changes

    def _send(self, is_last: bool) -> None:
        answer = self._answer(is_last)
        text = answer.content
        stops = self.request.stops
        if found := [text.index(stop) for stop in stops if stop in text]:
            text = text[: min(found)]
            self._stopped = True
        elif not is_last:
            # Half a character, or what may become a stop, waits for the next token.
            text = text.rstrip("\ufffd")
            begun = (size for stop in stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
            text = text[: len(text) - max(begun, default=0)]
        reasoning = (answer.reasoning_content or "")[self._reasoning_sent :]
        calls = (
            answer.tool_calls[: None if getattr(self.request, "parallel_tool_calls", True) else 1] if is_last else ()
        )
        if len(text) > self._sent or reasoning or calls or (is_last and self._unsent_tokens):
            self.emit(Piece(text[self._sent :], self._unsent_tokens, reasoning, calls))
            self._sent = max(self._sent, len(text))
            self._reasoning_sent += len(reasoning)
            self._has_called = bool(calls)
            self._unsent_tokens = []

    def _answer(self, is_last: bool) -> ChatAnswer:
        """The answer so far. It is decoded after a prompt's last tokens, so that it keeps its first space."""
        if self._reader:
            text = self._tokenizer.decode(self.written, clean_up_tokenization_spaces=False)
            return self._reader.read(text, is_last).answer
        ids = [token for token in self.written if token not in self._ends]
        before, whole = self._tokenizer.batch_decode(
            [self._context, self._context + ids], skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return ChatAnswer(whole[len(before) :])
