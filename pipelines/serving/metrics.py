"""What a server tells Prometheus."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import get_args

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from starlette.middleware import Middleware
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pipelines.serving.batching import Batcher, Reply
from registry.backend import Backend
from registry.errors import RegistryError
from registry.planning.query import Query

_PROBES = ("/ping", "/health", "/metrics")


class Metrics:
    """One server's counters of requests, and how its series is."""

    def __init__(self, backend: Backend, query: Query) -> None:
        self.registry = own = CollectorRegistry()
        self._backend = backend
        self._query = query
        self._requests = Counter("tvec_requests", "Requests, but for those of monitors.", ["status"], registry=own)
        self._latency = Histogram("tvec_request_seconds", "From their arrival to their answer's end.", registry=own)
        self._routes = Counter("tvec_route_requests", "Requests to each route.", ["route", "status"], registry=own)
        age = Gauge("tvec_newest_vector_age_seconds", "Since a current vector was last registered.", registry=own)
        age.set_function(self._age)
        own.register(self)

    def route(self) -> Route:
        """The route that Prometheus reads."""
        return Route("/metrics", lambda _: Response(generate_latest(self.registry), media_type=CONTENT_TYPE_LATEST))

    def middleware(self) -> Middleware:
        """What counts and times every request."""
        return Middleware(self._counting)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """The series' alerts. A server that cannot read its journal reports none, and not zeros."""
        from pipelines.series.journal.alerts import Kind
        from pipelines.series.opening import looking_at
        from pipelines.series.reporting.status import unfinished_call

        family = GaugeMetricFamily("tvec_alerts", "What needs a person, as `tvec status` lists it.", labels=["kind"])
        with suppress(RegistryError, OSError), looking_at(self._backend, self._query) as series:
            kinds = [alert.kind for alert in (*series.alerts(), *unfinished_call(series))]
            for kind in get_args(Kind) if series.state.arrivals else ():
                family.add_metric([kind], kinds.count(kind))
        yield family

    def _counting(self, app: ASGIApp) -> ASGIApp:
        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            status = 500
            start = time.perf_counter()

            async def sending(message: Message) -> None:
                nonlocal status
                status = message.get("status", status)
                await send(message)

            try:
                await app(scope, receive, sending)
            finally:
                if scope["type"] == "http":
                    self._count(scope, status, time.perf_counter() - start)

        return counted

    def _count(self, scope: Scope, status: int, seconds: float) -> None:
        """A route is named by its pattern, since clients choose the paths."""
        route = next((route.path for route in scope["app"].routes if route.path_regex.match(scope["path"])), "other")
        self._routes.labels(route, status).inc()
        if route not in _PROBES:
            self._requests.labels(status).inc()
            self._latency.observe(seconds)

    def _age(self) -> float:
        with suppress(RegistryError, ValueError):
            vectors = self._backend.planner().choices(self._query).vectors
            return (datetime.now(UTC) - datetime.fromisoformat(max(v.created for v in vectors))).total_seconds()
        return math.nan


class RowMetrics:
    """The counters of the rows that a server predicts."""

    def __init__(self, metrics: Metrics, batcher: Batcher) -> None:
        own = metrics.registry
        self._rows = Counter("tvec_rows", "Rows that were predicted, or abstained on.", registry=own)
        self._labels = Counter("tvec_predictions", "A classifier's answers.", ["label"], registry=own)
        self._abstentions = Counter("tvec_abstentions", "Rows that got no answer.", registry=own)
        Gauge("tvec_waiting_rows", "Rows in the queue.", registry=own).set_function(lambda: batcher.waiting_rows)

    def count(self, reply: Reply) -> None:
        """Take note of one request's answers."""
        self._rows.inc(len(reply.answers))
        self._abstentions.inc(sum(answer["prediction"] is None for answer in reply.answers))
        for label in reply.labels:
            self._labels.labels(label).inc()
