"""Real processes for tests: forks that are killed part-way, and servers on loopback."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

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


def free_port():
    """With the port 10,000 above it free too, which SeaweedFS takes for gRPC."""
    while True:
        port = 10_000 + int.from_bytes(os.urandom(2)) % 10_000
        with contextlib.suppress(OSError), socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", port))
            second.bind(("127.0.0.1", port + 10_000))
            return port


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if found := condition():
                return found
        time.sleep(0.1)
    raise TimeoutError(f"{condition} never held")


@contextlib.contextmanager
def running(command, log, url=None, **options):
    """A server and its children, until the block ends."""
    with log.open("w") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, start_new_session=True, **options)

    def ready():
        assert process.poll() is None, log.read_text()
        return urllib.request.urlopen(url, timeout=5).status == 200

    try:
        if url:
            wait_for(ready)
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
