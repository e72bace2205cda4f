"""Predictions through onnxruntime. Graphs are exported once, and kept in the cache; running them needs no torch."""

import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from cachetools import LRUCache

from pipelines.serving.predicting import ModelKey, Prediction, Predictor, predictions
from pipelines.serving.vector_sets import Mixture, VectorSet
from registry.backend import Backend
from registry.errors import InputError, warn
from registry.export.onnx_model import PROBES, OnnxModel, check_installed, check_same_answers, write_onnx
from registry.planning.query import Query
from registry.resolved import Resolved
from registry.store.files import cache_folder, new_folder
from registry.tasks import kind
from registry.tasks.labelled import Labelled
from registry.tasks.model import TaskModel
from registry.values.documents import digest
from registry.values.plan import Plan
from registry.weights.tensor import Array

_GRAPHS_KEPT = 8
_GRAPH_FORMAT = 1
_MARKER = ".tvec-graph"


class OnnxPredictor(Predictor):
    """A predictor on onnxruntime. LoRA vectors share one session, and a full finetune has its own."""

    batches_at_once = 2
    """A session takes several passes at once, so one batch can run while the next is planned and tokenised."""

    def __init__(self, backend: Backend, query: Query, int8: bool) -> None:
        check_installed()
        super().__init__(backend, query, "cpu", "float32")
        self._int8 = int8
        self._sessions = LRUCache[str, OnnxModel](_GRAPHS_KEPT)

    def _is_worth_merging(self, key: ModelKey, rows: int, alone: bool) -> bool:
        return not self._sets.mixture(key.plan)

    def _mixture(self, plan: Plan) -> Mixture | None:
        return self._sets.mixture(plan)

    def _features(self, texts: Sequence[str], mixtures: Sequence[Mixture]) -> Array:
        first = mixtures[0].vector_set
        return _features(self._session(first.family, partial(self._write_shared, first)), texts, mixtures)

    def _by_merged(self, plans: Sequence[Plan], texts: list[str], probabilities: bool) -> list[Prediction]:
        plan = plans[0]
        if not isinstance(kind(self._spec(plan).kind), Labelled):
            raise InputError("Only a classifier runs on ONNX. Leave out --runtime onnx.")
        if len(plan.terms) > 1:
            warn("A sum of vectors that are not plain LoRA runs on torch, since each date would need its own export.")
            return super()._by_merged(plans, texts, probabilities)
        session = self._session(plan.model_id, lambda folder: write_onnx(self._loaded(plan), folder, self._int8))
        return predictions(session.spec, session.logits(texts))

    def _session(self, name: str, write: Callable[[Path], None]) -> OnnxModel:
        with self._lock:
            if name not in self._sessions:
                self._sessions[name] = _cached(digest([name, self._int8, _GRAPH_FORMAT]), write)
            return self._sessions[name]

    def _write_shared(self, vector_set: VectorSet, folder: Path) -> None:
        from pipelines.serving.onnx_graph import write_shared_graph

        weights = np.full((len(PROBES), len(vector_set.vectors)), 1 / len(vector_set.vectors))
        mixtures = [Mixture(vector_set, row) for row in weights.tolist()]
        wanted = vector_set.logits(self._models.features(PROBES, mixtures), weights)
        self._models.live.unload()
        model = self._loaded(vector_set.bare_plan)
        write_shared_graph(model, vector_set, _inputs(vector_set, weights), folder, self._int8)
        check_same_answers(
            vector_set.logits(_features(OnnxModel(folder), PROBES, mixtures), weights), wanted, self._int8
        )

    def _loaded(self, plan: Plan) -> TaskModel:
        found = Resolved(plan, self.objects, device="cpu", dtype="float32")
        return TaskModel.of(found.model.requires_grad_(False), found.tokenizer, found.task)


def _features(session: OnnxModel, texts: Sequence[str], mixtures: Sequence[Mixture]) -> Array:
    """The input of the head's last layer. A pass has one set of vectors, so its cost does not grow with the series."""
    by_set = defaultdict[VectorSet, list[int]](list)
    for number, mixture in enumerate(mixtures):
        by_set[mixture.vector_set].append(number)

    def inputs(numbers: list[int]) -> dict[str, Array]:
        return _inputs(mixtures[numbers[0]].vector_set, np.array([mixtures[number].weights for number in numbers]))

    return session.outputs(texts, list(by_set.values()), inputs)


def _inputs(vector_set: VectorSet, weights: Array) -> dict[str, Array]:
    """The shared graph's inputs other than the tokens."""
    pairs = (vector_set.factors | vector_set.heads).items()
    arrays = {f"{layer}/{side}": array for layer, pair in pairs for side, array in enumerate(pair)}
    return {"weights": weights.astype(np.float32), "scales": vector_set.scales(weights), **arrays}


def _cached(name: str, write: Callable[[Path], None]) -> OnnxModel:
    """The graph of that name in the cache. One that is missing or damaged is written, and the oldest make room."""
    folder = cache_folder() / "onnx" / name
    with suppress(Exception):  # onnxruntime and tokenizers have no error class of their own.
        os.utime(folder)
        return OnnxModel(folder)
    shutil.rmtree(folder, ignore_errors=True)
    with new_folder(folder, _MARKER) as temporary:
        write(temporary)
    with suppress(FileNotFoundError):
        graphs = sorted(folder.parent.glob("[0-9a-f]*"), key=lambda path: path.stat().st_mtime)
        for old in graphs[:-_GRAPHS_KEPT]:
            shutil.rmtree(old)
    return OnnxModel(folder)
