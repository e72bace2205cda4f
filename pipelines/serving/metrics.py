"""What a server tells Prometheus."""

import math
from contextlib import suppress
from datetime import UTC, datetime

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from pipelines.serving.batching import Batcher, Reply
from registry.errors import RegistryError


class Metrics:
    """One server's counters."""

    def __init__(self, batcher: Batcher) -> None:
        self.registry = own = CollectorRegistry()
        self._predictor = batcher.predictor
        self.requests = Counter("tvec_requests", "Requests to /invocations.", ["status"], registry=own)
        self.latency = Histogram("tvec_request_seconds", "From a request's arrival to its answer.", registry=own)
        self._rows = Counter("tvec_rows", "Rows that were predicted, or abstained on.", registry=own)
        self._labels = Counter("tvec_predictions", "A classifier's answers.", ["label"], registry=own)
        self._abstentions = Counter("tvec_abstentions", "Rows that got no answer.", registry=own)
        Gauge("tvec_waiting_rows", "Rows in the queue.", registry=own).set_function(lambda: batcher.waiting_rows)
        age = Gauge("tvec_newest_vector_age_seconds", "Since a current vector was last registered.", registry=own)
        age.set_function(self._age)

    def count(self, reply: Reply) -> None:
        """Take note of one request's answers."""
        self._rows.inc(len(reply.answers))
        self._abstentions.inc(sum(answer["prediction"] is None for answer in reply.answers))
        for label in reply.labels:
            self._labels.labels(label).inc()

    def _age(self) -> float:
        with suppress(RegistryError, ValueError):
            vectors = self._predictor.backend.planner().choices(self._predictor.query).vectors
            return (datetime.now(UTC) - datetime.fromisoformat(max(v.created for v in vectors))).total_seconds()
        return math.nan
