"""Servers on loopback, for the benchmarks and the tests."""

import contextlib
import os
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

Found = TypeVar("Found")
_NO_PROFILES = str(Path(__file__).with_name("aws.ini"))
KEYS = {
    "AWS_ACCESS_KEY_ID": "testing-key",
    "AWS_SECRET_ACCESS_KEY": "testing-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": _NO_PROFILES,
    "AWS_SHARED_CREDENTIALS_FILE": _NO_PROFILES,
}


def free_port() -> int:
    """With the port 10,000 above it free too, which SeaweedFS takes for gRPC."""
    while True:
        port = 10_000 + int.from_bytes(os.urandom(2)) % 10_000
        with contextlib.suppress(OSError), socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", port))
            second.bind(("127.0.0.1", port + 10_000))
            return port


def wait_for(condition: Callable[[], Found], seconds: float = 180) -> Found:
    """Ask until there is an answer, and return it."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if found := condition():
                return found
        time.sleep(0.1)
    raise TimeoutError(f"{condition} never held")


@contextlib.contextmanager
def running(command: Sequence[object], log: Path, url: str | None = None, **options: Any) -> Iterator[Any]:
    """A process and its children, until the block ends. With `url`, it starts once that answers."""
    with log.open("w") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, start_new_session=True, **options)

    def ready() -> bool:
        if process.poll() is not None:
            raise RuntimeError(log.read_text())
        return not url or urllib.request.urlopen(url, timeout=5).status == 200

    try:
        wait_for(ready)
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def seaweedfs(folder: Path) -> Iterator[str]:
    """A real S3 server. Gives its endpoint."""
    ports = {part: free_port() for part in ("s3", "master", "volume", "filer")}
    command = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=256", "-volume.max=64", "-s3", "-s3.port.iceberg=0"]
    command += [f"-{part}.port={port}" for part, port in ports.items()]
    endpoint = f"http://127.0.0.1:{ports['s3']}"
    with running(command, folder / "weed.log", f"{endpoint}/status", cwd=folder, env=os.environ | KEYS):
        yield endpoint
