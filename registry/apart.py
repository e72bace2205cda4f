"""Run a generator in a fork, a step at a time, so that the memory of what it imports is freed when it ends."""

import multiprocessing
from collections.abc import Generator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TypeVar

from registry.errors import RegistryError

Item = TypeVar("Item")


def apart(steps: Generator[Item, None, None]) -> Generator[Item, None, None]:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=_follow, args=(steps, theirs, ours))
    child.start()
    theirs.close()
    try:
        while not isinstance(item := ours.recv(), StopIteration):
            if isinstance(item, BaseException):
                raise item
            yield item
            ours.send(None)
    except EOFError:
        raise RegistryError("The process that read the checkpoint ended early, perhaps for lack of memory.") from None
    finally:
        ours.close()
        child.join()


def _follow(steps: Generator[object, None, None], pipe: Connection, other_end: Connection) -> None:
    other_end.close()
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        try:
            while True:
                pipe.send(next(steps))
                pipe.recv()
        except (StopIteration, RegistryError, OSError) as ending:
            pipe.send(ending)
        finally:
            steps.close()
