"""CUDA graphs: all the code of training that only a GPU runs. Whoever replays a graph checks it first."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

Work = Callable[[], torch.Tensor]


class Recorder:
    """Records work as graphs. They share one pool, so that many shapes cost the memory of one."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, work: Work) -> Work:
        """A function that does the work again, on the same addresses. The work is done once here, to warm up."""
        graph = torch.cuda.CUDAGraph()
        usual = torch.cuda.current_stream()
        self._stream.wait_stream(usual)
        try:
            with torch.cuda.stream(self._stream):
                work()
                with torch.cuda.graph(graph, self._pool, self._stream), _refusing_to_wait():
                    result = work()
        finally:
            usual.wait_stream(self._stream)

        def replay() -> torch.Tensor:
            graph.replay()
            return result.clone()

        return replay


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """A context in which torch raises before it would wait for the device. The wait itself would spoil a capture."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # It calls itself a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
