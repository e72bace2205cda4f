"""Rows of any dates in one pass of a decoder or a T5, against each date's own merged model."""

import json
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import torch

from pipelines.serving import server
from pipelines.serving.completions.decoding import Decoder
from pipelines.serving.completions.generation import Ending, Generation, Piece
from pipelines.serving.completions.requests import TextRequest
from pipelines.serving.completions.rows import DecodedRows
from pipelines.serving.predicting import Predictor
from registry.api import backend_of
from registry.planning.query import Query
from registry.tasks.replies import ChatAnswer
from registry.values.period import Period
from registry.weights.merge import apply, mixing
from tests import tiny
from tests.chats import user
from tests.clients import serving
from tests.pipelines.training.test_current_models import saved
from tests.registry.weights.test_architectures import ARCHITECTURES, BART, GROUPED, SMALL

pytestmark = pytest.mark.filterwarnings("ignore:The (newest )?vector used", "ignore::UserWarning:peft")
MODELS = {name: pair for name, pair in ARCHITECTURES.items() if "Classification" not in name}
MODELS["MistralForCausalLM"] = (GROUPED | {"sliding_window": 4}, "all-linear")
MODELS["OPTForCausalLM"] = (SMALL | {"ffn_dim": 24, "word_embed_proj_dim": 16, "init_std": 0.2}, "all-linear")
MODELS["T5ForConditionalGeneration"] = (
    MODELS["T5ForConditionalGeneration"][0] | {"num_decoder_layers": 2},
    "all-linear",
)
MODELS["BartForConditionalGeneration"] = (SMALL | BART | {"decoder_start_token_id": 5}, ["q_proj", "fc1"])
ALONE = ("BartForConditionalGeneration", "MambaForCausalLM")
"""These cannot be padded on the left, so each of their answers has its own passes."""
YEARS = range(2010, 2022, 2)
DATES = [*map(str, YEARS), "2011", "2013-03", "2019-11"]


def series(name, reg, folder, dense=False, **task):
    config, targets = MODELS[name]
    base = saved(name, config, folder / "base")
    for year in YEARS:
        if dense:
            run = tiny.save_finetune(base, folder / str(year), year, size=0.2)
        else:
            run = tiny.save_adapter(base, folder / str(year), year, target_modules=targets, r=1 + year % 3, size=0.4)
        reg.add(run, task="news", period=year, base=base, **(task or {"kind": "lm"}))
    return Predictor(backend_of(reg), Query("news"), dtype="float32")


def asked(predictor, date, prompt, **options):
    """A generation, and the list that its events go to."""
    (plan,) = predictor.plans([Period.parse(date)]).values()
    events = []
    fields = {"model": "news", "prompt": prompt, "temperature": 0, "logprobs": 0} | options
    return Generation(TextRequest(**fields), plan, events.append), events


def decoded(predictor, generations, steps_apart=0):
    decoder = Decoder(predictor)
    for generation in generations:
        decoder.waiting.append(generation)
        for _ in range(steps_apart):
            decoder.step()
    while decoder.is_busy:
        decoder.step()


def logprobs(events):
    if not isinstance(events[-1], Ending):
        raise events[-1]
    return [token.logprob for event in events if isinstance(event, Piece) for token in event.tokens]


@torch.no_grad()
def by_generate(found, generation):
    """The tokens and log-probabilities of transformers' own `generate` on the merged model."""
    ids = torch.tensor([generation.source], device=found.model.device)
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": 1}
    output = found.model.generate(input_ids=ids, max_new_tokens=generation.request.max_tokens, **options)
    tokens = output.sequences[0, -len(output.logits) :].tolist()
    pairs = zip(output.logits, tokens, strict=True)
    return tokens, [logits[0].log_softmax(0)[token].item() for logits, token in pairs if token != 1]


def prompts(count):
    rng = random.Random(0)
    return [(" ".join(rng.sample(tiny.WORDS[8:], rng.randint(1, 9))), rng.randint(1, 9)) for _ in range(count)]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "dense"), [*((name, False) for name in MODELS), ("LlamaForCausalLM", True)])
def test_answers_that_join_and_leave_are_those_of_each_dates_own_model(name, dense, reg, tmp_path, monkeypatch):
    predictor = series(name, reg, tmp_path, dense)
    predictor.warm_up()
    pairs = [asked(predictor, d, text, max_tokens=most) for d, (text, most) in zip(DATES, prompts(9), strict=True)]
    sizes = []
    step = DecodedRows.step
    with monkeypatch.context() as patch:
        patch.setattr(DecodedRows, "step", lambda own, *given: sizes.append(len(own.logits)) or step(own, *given))
        if not dense:
            patch.delattr(apply, "_write")
        decoded(predictor, [generation for generation, _ in pairs[:5]], steps_apart=1)
        decoded(predictor, [generation for generation, _ in pairs[5:]])
    for date, (generation, events) in zip(DATES, pairs, strict=True):
        found = logprobs(events)
        tokens, wanted = by_generate(reg.resolve("news", date), generation)
        assert found == pytest.approx(wanted, abs=1e-3)
        assert generation.written == tokens
    assert (max(sizes) > 1) == (name not in ALONE and not dense)


def test_each_request_keeps_its_own_seed_sampling_and_stops(reg, tmp_path):
    predictor = series("LlamaForCausalLM", reg, tmp_path)
    ways = [{"seed": 1}, {"seed": 2}, {"seed": 1, "top_k": 3}, {"seed": 3, "stop": "w1"}, {"seed": 4, "min_p": 0.5}]
    ways += [{"seed": 1, "frequency_penalty": 2, "logit_bias": {20: 3}}]

    def answers(steps_apart):
        pairs = [asked(predictor, d, "w1 w2", temperature=1, **way) for d, way in zip(DATES, ways, strict=False)]
        decoded(predictor, [generation for generation, _ in pairs], steps_apart)
        return [(tuple(generation.written), events[-1]) for generation, events in pairs]

    assert answers(steps_apart=0) == answers(steps_apart=2) == answers(steps_apart=20)
    assert len(set(answers(steps_apart=0))) == len(ways)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "T5ForConditionalGeneration"])
def test_a_lack_of_memory_makes_the_batch_smaller_and_a_bad_request_fails_alone(name, reg, tmp_path, monkeypatch):
    predictor = series(name, reg, tmp_path)
    read = DecodedRows._read

    def within_memory(own, runner, new):
        logits = read(own, runner, new)
        if sum(map(len, own._tokens)) > 20:
            raise torch.OutOfMemoryError
        return logits

    monkeypatch.setattr(DecodedRows, "_read", within_memory)
    pairs = [asked(predictor, date, "w1 w2", max_tokens=8, logit_bias={1: -100}) for date in DATES[:5]]
    bad, errors = asked(predictor, "2010", "w1", logit_bias={64: 1})
    decoded(predictor, [bad, *(generation for generation, _ in pairs)])
    assert list(map(str, errors)) == ["logit_bias: the model has no token 64."]
    for date, (generation, _) in zip(DATES, pairs, strict=False):
        again, _ = asked(predictor, date, "w1 w2", max_tokens=8, logit_bias={1: -100})
        decoded(predictor, [again])
        assert generation.written == again.written
        assert len(again.written) == 8


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "T5ForConditionalGeneration", "MambaForCausalLM"])
@pytest.mark.parametrize("task", [{"labels": "left,far right,far left"}, {"kind": "summarization", "target_tokens": 5}])
def test_predict_gives_each_row_its_own_date_without_a_switch(name, task, reg, tmp_path, monkeypatch):
    predictor = series(name, reg, tmp_path, **task)
    predictor.warm_up()
    rows = [(text, DATES[number % len(DATES)]) for number, (text, _) in enumerate(prompts(18))]
    plans = predictor.plans(map(Period.parse, DATES))
    with monkeypatch.context() as patch:
        patch.delattr(apply, "_write")
        found = predictor.answer([text for text, _ in rows], [plans[Period.parse(date)] for _, date in rows], True)
    models = {date: reg.resolve("news", date) for date in DATES}
    assert [each.answer for each in found] == [models[date].predict(text)[0] for text, date in rows]
    for each, (text, date) in zip(found, rows, strict=True) if "labels" in task else ():
        assert each.probabilities == pytest.approx(models[date].predict_proba(text)[0], abs=1e-4)


def test_the_vectors_on_the_device_have_a_limit_in_bytes(reg, tmp_path, monkeypatch):
    monkeypatch.setattr(mixing, "_MOST_BYTES", 6000)
    predictor = series("LlamaForCausalLM", reg, tmp_path)
    pairs = [asked(predictor, date, "w1 w2", max_tokens=3) for date in DATES]
    decoded(predictor, [generation for generation, _ in pairs])
    assert 0 < predictor._models.live._mixer._kept.currsize <= 6000
    for date, (generation, _) in zip(DATES, pairs, strict=True):
        assert generation.written == by_generate(reg.resolve("news", date), generation)[0]


@pytest.fixture
def url(support):
    with serving(server.application(Predictor(backend_of(support), Query("support")))) as url:
        yield url


def chat(**options):
    return {"model": "support", "messages": [user("12 bbb")], "temperature": 0} | options


def endless(support):
    return chat(logit_bias={support.resolve("support").tokenizer("x").input_ids[0]: 100}, stream=True)


def test_a_client_that_stops_reading_holds_nobody_up(url, support, monkeypatch):
    monkeypatch.setattr(Generation, "_answer", lambda own, _: ChatAnswer("x" * 100_000 * len(own.written)))
    body = json.dumps(endless(support)).encode()
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as stalled:
        stalled.sendall(
            b"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % len(body) + body
        )
        assert stalled.recv(12) == b"HTTP/1.1 200"
        for _ in range(3):
            assert requests.post(f"{url}/v1/chat/completions", json=chat(max_tokens=100), timeout=30).ok


def test_a_long_generation_does_not_block_invocations(url, support, monkeypatch):
    step = DecodedRows.step
    steps = []
    monkeypatch.setattr(DecodedRows, "step", lambda *given: steps.append(time.sleep(0.05)) or step(*given))
    with requests.post(f"{url}/v1/chat/completions", json=endless(support), stream=True, timeout=30):
        rows = {"dataframe_records": [{"text": "12 bbb", "date": "2019"}]}
        assert (
            requests.post(f"{url}/invocations", json=rows, timeout=30).json()["predictions"][0]["prediction"] == "B old"
        )
        assert len(steps) < 100


def test_clients_of_different_dates_share_passes(url, monkeypatch):
    step = DecodedRows.step
    sizes = []
    monkeypatch.setattr(
        DecodedRows, "step", lambda own, *a: sizes.append(len(a[1])) or time.sleep(0.05) or step(own, *a)
    )
    with ThreadPoolExecutor(6) as pool:
        bodies = [chat(model=f"support@{year}") for year in (2019, 2021) * 3]
        replies = pool.map(lambda body: requests.post(f"{url}/v1/chat/completions", json=body, timeout=30), bodies)
        assert [reply.json()["choices"][0]["message"]["content"] for reply in replies] == ["B old", "B new"] * 3
    assert max(sizes) > 3


def test_ping_fails_after_a_fault_on_openais_routes(url, monkeypatch):
    def fault(*_, **__):
        raise RuntimeError("device-side assert triggered")

    assert requests.post(f"{url}/v1/chat/completions", json=chat(), timeout=30).ok
    with monkeypatch.context() as patch:
        patch.setattr(mixing.Mixer, "select", fault)
        assert requests.post(f"{url}/v1/chat/completions", json=chat(), timeout=30).status_code == 500
        assert "device-side assert" in requests.get(f"{url}/ping", timeout=30).json()["message"]
    assert requests.get(f"{url}/ping", timeout=30).ok
