"""Completions from llama.cpp or vLLM. Each request is planned here, and forwarded with its plan's adapters."""

import asyncio
import json
import re
import shutil
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from pipelines.serving import http
from pipelines.serving.access import guarded
from pipelines.serving.completions.requests import ChatRequest, CompletionRequest, Sampling, TextRequest
from pipelines.serving.completions.routes import Completions, Replies
from pipelines.serving.metrics import Metrics
from registry.backend import Backend
from registry.data.tables.messages import defused, pattern_of, prompted
from registry.errors import InputError, RegistryError, gist, say
from registry.planning.query import Query
from registry.resolved import Resolved
from registry.values.period import Period
from registry.values.plan import Plan, Term
from registry.weights.ingest.checkpoint import chat_template_in
from registry.weights.reader import StoredModel

_ADAPTERS_KEPT = 32
"""How many plans vLLM has loaded at a time."""


class Prompting(NamedTuple):
    """What a vector needs done to the messages, before an engine applies the base's template."""

    prompt: str
    special_tokens: re.Pattern[str] | None
    obstacle: str | None
    """Why the base's template would give it the wrong tokens."""


class Engine:
    """A server that has the series' base loaded. Which of the two it is follows from its list of models."""

    def __init__(self, url: str, backend: Backend, adapters: Path) -> None:
        if not re.match(r"https?://", url):
            raise InputError(f"--engine takes a URL such as http://127.0.0.1:8080, not {url!r:.80}.")
        self._url = url.rstrip("/").removesuffix("/v1")
        self._backend = backend
        self._folder = adapters.resolve()
        self._prompting = lru_cache(256)(lambda vector: _prompting_of(backend.objects.open(vector)))
        self._found_vllm = False
        self._exported: dict[str, None] = {}
        """The names of the adapters that were written for vLLM, the last used at the end."""
        self._in_use = Counter[str]()
        self._loading = asyncio.Lock()

    @asynccontextmanager
    async def connected(self, _: Starlette) -> AsyncIterator[None]:
        """The lifespan of an application that uses it."""
        unlimited = aiohttp.ClientTimeout(sock_connect=10)
        async with aiohttp.ClientSession(timeout=unlimited, connector=aiohttp.TCPConnector(limit=0)) as self._session:
            yield

    async def ping(self, query: Query, _: Request) -> Response:
        """Succeeds while today has a plan, and the engine what that needs."""
        try:
            (plan,) = await asyncio.to_thread(self._backend.plans, [query])
            await asyncio.to_thread(self.check, plan)
            if not await self._is_vllm():
                await self._scales(plan)
        except (RegistryError, HTTPException) as error:
            return http.unhealthy(error)
        return PlainTextResponse("\n")

    def check(self, plan: Plan) -> None:
        """Refuse a plan that is no sum of LoRA adapters."""
        for term in plan.terms:
            manifest = self._backend.objects.open(term.vector).manifest
            if not manifest.adapter or term.only or any(name in manifest.stored for name in manifest.weights):
                raise InputError(f"An engine takes only LoRA, and {term.task}@{term.period} has other weights.")

    async def replies(self, request: CompletionRequest, plan: Plan) -> Replies:
        """The chunks of a stream, or the one whole reply."""
        body = await asyncio.to_thread(self._body, request, plan)
        ask = self._ask_vllm if self._found_vllm or await self._is_vllm() else self._ask_llama_cpp
        path = "/v1/chat/completions" if isinstance(request, ChatRequest) else "/v1/completions"
        shaped = _with_plain_logprobs if isinstance(request, TextRequest) else dict
        self._in_use[name := _name_of(plan)] += 1
        try:
            async with await ask(path, body, plan) as response:
                await _check_status(response)
                if not request.stream:
                    yield shaped(await response.json())
                    return
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        yield shaped(json.loads(line.removeprefix(b"data: ")))
        finally:
            self._in_use -= Counter([name])

    def _body(self, request: CompletionRequest, plan: Plan) -> dict[str, Any]:
        """Every setting is spelt out, since each engine has defaults of its own."""
        self.check(plan)
        names = {*Sampling.model_fields, "max_tokens", "stream", "logprobs"}
        body = request.model_dump(mode="json", include=names, exclude_none=True) | {"stop": request.stops}
        if request.stream:
            body["stream_options"] = request.stream_options.model_dump()
        if isinstance(request, TextRequest):
            return body | {"prompt": request.prompt} | ({"echo": True} if request.echo else {})
        assert isinstance(request, ChatRequest)
        prompting = self._prompting(next(term.vector for term in plan.terms if term.task == plan.task))
        if prompting.obstacle:
            raise InputError(f"{prompting.obstacle} Use /v1/completions, or serve without --engine.")
        turns = defused(request.turns, prompting.special_tokens)
        if tools := turns[0].pop("tools", None):
            body |= {"tools": tools, "parallel_tool_calls": request.parallel_tool_calls}
        turns = [{name: part for name, part in turn.items() if name != "weight"} for turn in turns]
        if request.logprobs:
            body["top_logprobs"] = max(request.top_logprobs, 1)
        return body | {"messages": prompted(turns, prompting.prompt)}

    async def _is_vllm(self) -> bool:
        self._found_vllm = any(model.get("owned_by") == "vllm" for model in (await self._get("/v1/models"))["data"])
        return self._found_vllm

    async def _ask_llama_cpp(self, path: str, body: dict[str, Any], plan: Plan) -> aiohttp.ClientResponse:
        if body.get("echo"):
            raise InputError("echo: llama.cpp cannot honour it.")
        # With its cache, it would reuse a prompt that was read under other scales.
        own = {"lora": await self._scales(plan), "cache_prompt": False, "repeat_penalty": 1}
        return await self._post(path, body | own)

    async def _scales(self, plan: Plan) -> list[dict[str, float]]:
        """A plan as scales of llama.cpp's adapters. They are listed anew each time: it may have been restarted."""
        loaded = await self._get("/lora-adapters")
        scales = {adapter["id"]: 0.0 for adapter in loaded}
        for term in plan.terms:
            hash_in_name = _alone(plan, term).model_id
            if not (found := [adapter["id"] for adapter in loaded if hash_in_name in Path(adapter["path"]).name]):
                raise HTTPException(
                    503,
                    f"llama-server has no adapter named {term.task}-{term.period}-{hash_in_name}. Write it with `tvec "
                    f"export {term.task} --adapter`, convert it under that name, and start llama-server with it.",
                )
            scales[found[0]] += term.weight
        return [{"id": number, "scale": scale} for number, scale in scales.items()]

    async def _ask_vllm(self, path: str, body: dict[str, Any], plan: Plan) -> aiohttp.ClientResponse:
        """A request for vLLM, which takes one adapter and never reads a name twice. So each sum has its own name."""
        name = _name_of(plan)
        body = body | {"model": name, "repetition_penalty": 1}
        if name in self._exported:
            self._exported[name] = self._exported.pop(name)
        if (response := await self._post(path, body)).status != 404:
            return response
        response.release()
        async with self._loading:
            if name not in {model["id"] for model in (await self._get("/v1/models"))["data"]}:
                await self._load(name, plan)
        return await self._post(path, body)

    async def _load(self, name: str, plan: Plan) -> None:
        await asyncio.to_thread(Resolved(plan, self._backend.objects).save_adapter, self._folder / name)
        self._exported[name] = None
        adapter = {"lora_name": name, "lora_path": str(self._folder / name)}
        async with await self._post("/v1/load_lora_adapter", adapter) as response:
            if not response.ok:
                raise HTTPException(
                    503,
                    f"vLLM did not load {adapter['lora_path']}: {await response.text():.300} It needs --enable-lora, "
                    "a --max-lora-rank for the sum, VLLM_ALLOW_RUNTIME_LORA_UPDATING, and to see that folder.",
                )
        while len(self._exported) > _ADAPTERS_KEPT and (idle := [n for n in self._exported if n not in self._in_use]):
            del self._exported[oldest := idle[0]]
            (await self._post("/v1/unload_lora_adapter", {"lora_name": oldest})).release()
            shutil.rmtree(self._folder / oldest, ignore_errors=True)

    async def _get(self, path: str) -> Any:
        async with await self._request("GET", path) as response:
            if not response.ok:
                raise HTTPException(503, f"The engine answers {path} with the status {response.status}.")
            return await response.json()

    async def _post(self, path: str, body: dict[str, Any]) -> aiohttp.ClientResponse:
        return await self._request("POST", path, body)

    async def _request(self, method: str, path: str, body: dict[str, Any] | None = None) -> aiohttp.ClientResponse:
        try:
            return await self._session.request(method, self._url + path, json=body)
        except aiohttp.ClientError as error:
            raise HTTPException(503, f"The engine cannot be reached: {gist(error)}") from None


def serve(backend: Backend, query: Query, url: str, adapters: Path, host: str, port: int) -> None:
    """Forward to an engine until the process is ended."""
    forwarding = application(backend, query, url, adapters)
    say(f"The series' sums have a rank of up to {_largest_rank(backend, query)}. vLLM needs a --max-lora-rank of that.")
    http.run(forwarding, host, port)


def application(backend: Backend, query: Query, url: str, adapters: Path) -> Starlette:
    """The ASGI application. It loads no model."""
    engine = Engine(url, backend, adapters)
    engine.check(*backend.plans([replace(query, latest=True)]))
    metrics = Metrics(backend, query)
    routes = [Route(path, partial(engine.ping, query)) for path in ("/ping", "/health")]
    routes += [metrics.route(), *Completions(backend, query, engine).routes()]
    middleware = [metrics.middleware(), Middleware(guarded)]
    return Starlette(routes=routes, middleware=middleware, lifespan=engine.connected)


def _name_of(plan: Plan) -> str:
    return f"{plan.task}-{plan.model_id}"


def _with_plain_logprobs(reply: dict[str, Any]) -> dict[str, Any]:
    """llama.cpp gives a text's log-probabilities in the shape that OpenAI has for a chat."""
    for choice in reply.get("choices", ()):
        if (tokens := (choice.get("logprobs") or {}).get("content")) is not None:
            choice["logprobs"] = {
                "tokens": [own["token"] for own in tokens],
                "token_logprobs": [own["logprob"] for own in tokens],
                "top_logprobs": [{other["token"]: other["logprob"] for other in own["top_logprobs"]} for own in tokens],
            }
    return reply


def _largest_rank(backend: Backend, query: Query) -> int:
    """The rank of the largest sum that the series serves: for today, or for a date between two periods."""
    vectors = backend.planner().choices(query).vectors
    dates = [None, *(Period.parse(version.span.end) for version in vectors)]
    plans = backend.plans([replace(query, period=date) for date in dates])
    return max(sum(_rank_of(backend.objects.open(term.vector)) for term in plan.terms) for plan in plans)


def _rank_of(vector: StoredModel) -> int:
    return max((tensor.shape[0] for name, tensor in vector.manifest.stored.items() if name.endswith("/A")), default=0)


def _alone(plan: Plan, term: Term) -> Plan:
    """The plan that is one term's vector as it was trained."""
    return plan.model_copy(update={"task": term.task, "terms": (term.model_copy(update={"weight": 1.0}),)})


def _prompting_of(vector: StoredModel) -> Prompting:
    assert vector.base
    files, base_files = ({name: model.file(name) for name in model.manifest.files} for model in (vector, vector.base))
    task = vector.manifest.task
    obstacle = None
    if not (task and task.chat_template and chat_template_in(files)):
        obstacle = "This model was not trained with a chat template, and an engine would apply one."
    elif chat_template_in(files) != chat_template_in(base_files):
        obstacle = "This model has a chat template of its own, and an engine would apply the base's."
    added = json.loads(files.get("tokenizer.json", "{}")).get("added_tokens", ())
    special = pattern_of(token["content"] for token in added if token["special"])
    return Prompting(task.prompt if task else "", special, obstacle)


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if not response.ok:
        status = response.status if response.status in (400, 503) else 502
        raise HTTPException(status, f"The engine refused the request: {await response.text():.500}")
