"""Forks of the test process, some of them killed part-way."""

import io
import itertools
import multiprocessing
import os
import resource
import signal
import sys

import pytest

from registry import RegistryError

FORK = multiprocessing.get_context("fork")


def started(work, *arguments):
    """A fork, which is spared the seconds that importing torch and MLflow takes."""
    process = FORK.Process(target=work, args=arguments)
    process.start()
    return process


def exit_code(process):
    process.join(120)
    code = process.exitcode
    process.kill()
    return code


def killed_at(step, work):
    """Run `work` and kill it just before its nth lasting change. False if it ended first."""

    def doomed():
        import botocore.client
        import sqlalchemy

        steps = itertools.count()

        def tick(*_):
            if next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        def call(client, operation, arguments, original=botocore.client.BaseClient._make_api_call):
            if operation.startswith(("Put", "Delete", "Complete")):
                tick()
            return original(client, operation, arguments)

        def audit(event, arguments):
            if event == "os.rename" or (
                event == "os.remove" and "/mlruns" in str(arguments[0]) and os.access(arguments[0], 0)
            ):
                tick()

        def statement(connection, cursor, text, *_):
            if text.startswith(("INSERT", "DELETE")) and " model" in text.replace("registered_", "")[:25]:
                tick()

        botocore.client.BaseClient._make_api_call = call
        sqlalchemy.event.listen(sqlalchemy.Engine, "after_cursor_execute", statement)
        sys.addaudithook(audit)
        work()

    code = exit_code(started(doomed))
    assert code in (0, -signal.SIGKILL)
    return code != 0


def fails_on_a_full_disk(room, work):
    """No file can grow past `room` bytes."""

    def limited():
        sys.stderr = io.StringIO()  # So that it is not the progress bar that fails.
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with pytest.raises((OSError, RegistryError)):
            work()

    assert exit_code(started(limited)) == 0
