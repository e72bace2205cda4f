"""The routes under /v1, through OpenAI's own client."""

import json
import time
from collections import Counter
from pathlib import Path

import openai
import pytest
import torch
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

import pipelines
from benchmarks.servers import free_port
from pipelines.serving import server
from pipelines.serving.completions import engines
from pipelines.serving.completions.generation import Generation
from pipelines.serving.predicting import Predictor
from registry.api import backend_of
from registry.planning.query import Query
from tests import chats, tiny
from tests.chats import user
from tests.clients import client_of, serving

pytestmark = pytest.mark.filterwarnings("ignore:The vector used")
QUESTION = [user("12 bbb")]


@pytest.fixture
def client(support):
    with client_of(server.application(Predictor(backend_of(support), Query("support")))) as client:
        yield client


def ask(client, model="support", **options):
    return client.chat.completions.create(model=model, **{"messages": QUESTION, "temperature": 0} | options)


def text_of(reply):
    return reply.choices[0].message.content


def test_each_date_gets_its_model_with_its_usage(client, support):
    assert [model.id for model in client.models.list()] == ["support", "support@2019", "support@2021"]
    assert text_of(ask(client, "support@2019-08-15")) == "B old"
    reply = ask(client)
    assert text_of(reply) == "B new"
    assert reply.choices[0].finish_reason == "stop"
    assert reply.model == "support"
    ids = support.resolve("support").tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert reply.usage.prompt_tokens == len(ids)
    assert reply.usage.completion_tokens == len("B new") + 1


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [({}, "B new", "stop"), ({"stop": ["ne!", "ew"]}, "B n", "stop"), ({"max_completion_tokens": 3}, "B n", "length")],
)
def test_a_stream_adds_up_to_the_whole_answer(options, text, reason, client):
    *chunks, last = ask(client, stream=True, stream_options={"include_usage": True}, **options)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text_of(ask(client, **options)) == text
    assert len(chunks) > 2
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-1].choices[0].finish_reason == reason
    assert last.usage == ask(client, **options).usage


def test_log_probabilities_are_those_of_the_resolved_model(client, support):
    found = support.resolve("support, 2020")
    prompt = found.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    (choice,) = client.completions.create(model="support@2020", prompt=prompt, temperature=0, logprobs=2).choices
    ids = found.tokenizer(prompt + choice.text, return_tensors="pt").input_ids
    with torch.no_grad():
        every = (
            found.model(ids.to(found.model.device))
            .logits[0, :-1]
            .cpu()
            .log_softmax(1)
            .gather(1, ids[0, 1:, None])[:, 0]
        )
    assert choice.text.startswith("B")
    assert choice.logprobs.token_logprobs == pytest.approx(every[-len(choice.text) :].tolist(), abs=1e-4)


def test_sampling_follows_its_parameters(client, support):
    x, y = support.resolve("support").tokenizer("xy").input_ids

    def drawn(**options):
        return text_of(ask(client, **{"temperature": 2, "max_tokens": 12, "logit_bias": {x: 100, y: 100}} | options))

    assert drawn(seed=1) == drawn(seed=1) != drawn(seed=2)
    assert set(drawn(seed=3)) <= {"x", "y"}
    assert drawn(top_p=0.01) == drawn(extra_body={"top_k": 1}) == drawn(temperature=0)
    plain, penalised = (Counter(drawn(temperature=0, frequency_penalty=penalty)) for penalty in (-2, 2))
    assert max(penalised.values()) < max(plain.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 2}, "n: Input should be 1"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "does not write tools"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"temperature": 3}, "temperature"),
        ({"messages": [user([{"type": "image_url"}])]}, "a part of the type .*image_url"),
        ({"messages": [user("a" * 300)], "stream": True}, "The model takes 256 tokens"),
        ({"model": "support@soon"}, "soon"),
    ],
)
def test_what_cannot_be_honoured_is_a_400(options, message, client):
    with pytest.raises(openai.BadRequestError, match=message):
        ask(client, **options)


def test_another_task_is_a_404(client):
    with pytest.raises(openai.NotFoundError, match="Ask for support or support@DATE"):
        ask(client, "gpt-4")


def test_the_work_for_a_client_that_left_is_dropped(client, support, monkeypatch):
    steps = []
    drawn = Generation.drawn
    monkeypatch.setattr(Generation, "drawn", lambda *given: steps.append(time.sleep(0.02)) or drawn(*given))
    with ask(client, stream=True, logit_bias={support.resolve("support").tokenizer("x").input_ids[0]: 100}) as stream:
        next(stream)
    assert text_of(ask(client)) == "B new"
    assert len(steps) < 100


def like_vllm(base, loaded):
    """A server with vLLM's documented routes. It reads an adapter once, when its name is loaded."""
    tokenizer = chats.tokenizer()

    async def load(request):
        fields = await request.json()
        if fields["lora_name"] in loaded:
            return JSONResponse({"message": "It has already been loaded."}, 400)
        loaded[fields["lora_name"]] = tiny.with_adapter(base, fields["lora_path"])
        return JSONResponse("Success")

    async def unload(request):
        del loaded[(await request.json())["lora_name"]]
        return JSONResponse("Success")

    async def complete(request):
        fields = await request.json()
        if fields["model"] not in loaded:
            return JSONResponse({"error": {"message": "The model does not exist.", "code": 404}}, 404)
        ids = tokenizer.apply_chat_template(fields["messages"], add_generation_prompt=True, return_tensors="pt")
        made = loaded[fields["model"]].generate(**ids, max_new_tokens=8)[0, ids["input_ids"].shape[1] :]
        text = tokenizer.decode(made, skip_special_tokens=True)
        if not fields["stream"]:
            return JSONResponse({"model": fields["model"], "choices": [{"message": {"content": text}}]})
        events = [*(json.dumps({"choices": [{"delta": {"content": letter}}]}) for letter in text), "[DONE]"]
        return StreamingResponse((f"data: {event}\n\n" for event in events), media_type="text/event-stream")

    def models(_):
        return JSONResponse({"data": [{"id": name, "owned_by": "vllm"} for name in ("base", *loaded)]})

    posts = {"load_lora_adapter": load, "unload_lora_adapter": unload, "chat/completions": complete}
    routes = [Route(f"/v1/{path}", endpoint, methods=["POST"]) for path, endpoint in posts.items()]
    return Starlette(routes=[Route("/v1/models", models), *routes])


def test_vllm_gets_an_adapter_for_each_plan_and_never_serves_a_stale_one(support, chat_base, monkeypatch):
    monkeypatch.setattr(engines, "_ADAPTERS_KEPT", 2)
    loaded = {}
    with (
        serving(like_vllm(chat_base, loaded)) as url,
        client_of(engines.application(backend_of(support), Query("support"), url, Path("adapters"))) as client,
    ):
        assert "".join(chunk.choices[0].delta.content for chunk in ask(client, stream=True)) == "B new"
        assert [text_of(ask(client, "support@2020"))] == support.resolve("support, 2020").predict([QUESTION])
        old_habits = [row | {"date": "2022"} for row in chats.rows(2019, 60, seed=1)]
        assert pipelines.update("support", old_habits).promoted == ["2022"]
        assert text_of(reply := ask(client)) == "B old"
        assert reply.model == "support"
        assert sorted(loaded) == sorted(path.name for path in Path("adapters").glob("support-*"))
        assert len(loaded) == 2
        loaded.clear()  # As when vLLM starts again.
        assert text_of(ask(client)) == "B old"


def test_an_engine_that_is_down_is_a_503(support):
    url = f"http://127.0.0.1:{free_port()}"
    with (
        client_of(engines.application(backend_of(support), Query("support"), url, Path("adapters"))) as client,
        pytest.raises(openai.InternalServerError, match=r"503.*The engine cannot be reached"),
    ):
        ask(client)
