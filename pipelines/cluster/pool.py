"""Where Ray runs a call: as a task on any CPU, or on a worker that keeps one GPU for its whole life."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import ray

from pipelines.project.params import Ray
from registry.errors import InputError

_RETRIES = 3


class _Worker:
    """Ray gives a process its GPU once. One that ran tasks for several would stay on the first."""

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        return function(*arguments)


def _without_gpus(function: Callable[..., Any], *arguments: object) -> Any:
    """Ray shows all GPUs to a task that asked for none, and every such task would take the first."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return function(*arguments)


class Pool:
    """Runs calls on a cluster, and retries those whose worker is lost. Several threads may use it."""

    def __init__(self, needs: Ray) -> None:
        self._needs = needs
        self._idle = SimpleQueue[Any]()
        if needs.gpus:
            nodes = (node["Resources"] for node in ray.nodes() if node["Alive"])
            count = sum(int(min(has.get("GPU", 0) / needs.gpus, has.get("CPU", 0) / needs.cpus)) for has in nodes)
            if not count:
                raise InputError(
                    f"params.yaml: ray: no node has {needs.gpus:g} GPUs and {needs.cpus:g} CPUs. Ask for less."
                )
            options = {"num_cpus": needs.cpus, "num_gpus": needs.gpus, "max_restarts": -1, "max_task_retries": _RETRIES}
            for _ in range(count):
                self._idle.put(ray.remote(**options)(_Worker).remote())
            self._threads = ThreadPoolExecutor(count)
        else:
            self._task = ray.remote(num_cpus=needs.cpus, max_retries=_RETRIES)(_without_gpus)

    def submit(self, function: Callable[..., Any], *arguments: object) -> "Future[Any]":
        """Start a call."""
        if self._needs.gpus:
            return self._threads.submit(self._on_a_gpu, function, *arguments)
        started: Future[Any] = self._task.options(name=function.__name__).remote(function, *arguments).future()
        return started

    def close(self) -> None:
        """Drop the calls that are still waiting for a GPU."""
        if self._needs.gpus:
            self._threads.shutdown(wait=False, cancel_futures=True)

    def _on_a_gpu(self, *call: object) -> Any:
        worker = self._idle.get()
        try:
            return ray.get(worker.call.remote(*call))
        finally:
            self._idle.put(worker)
