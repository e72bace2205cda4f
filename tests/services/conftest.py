"""Real servers on loopback. One that is not installed fails its tests; nothing is skipped.

The tests are in two groups, one for each core.
"""

import os
import shutil
import subprocess
import uuid
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import boto3
import pytest

from benchmarks.servers import free_port, running, seaweedfs, wait_for
from registry import Registry


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with seaweedfs(tmp_path_factory.mktemp("s3")) as endpoint:
        client = boto3.client("s3", endpoint_url=endpoint)
        client.create_bucket(Bucket="team")
        client.put_object(Bucket="team", Key="ready", Body=bytes(10_000))
        yield client


@pytest.fixture
def url(s3, monkeypatch):
    """An unused prefix."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.meta.endpoint_url)
    return f"s3://team/{uuid.uuid4().hex}"


@contextmanager
def postgresql(log):
    programs = Path(shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"))).parent
    port = free_port()
    user = {"user": "postgres"} if os.geteuid() == 0 else {}  # It refuses to run as root.
    with TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, "postgres")
        create = [programs / "initdb", "-D", folder, "-U", "team", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run(create, check=True, capture_output=True, cwd=folder, **user)
        start = [programs / "postgres", "-D", folder, "-h", "127.0.0.1", "-p", port, "-k", folder, "-F"]
        with running(start, log, cwd=folder, **user) as server:
            wait_for(lambda: "ready to accept" in log.read_text())
            try:
                yield f"postgresql+psycopg2://team@127.0.0.1:{port}/postgres"
            finally:
                server.send_signal(3)  # Its children are in sessions of their own, so it has to end them.
                server.wait(30)


@pytest.fixture(scope="session")
def server(s3, tmp_path_factory):
    """The URL of an MLflow server, and that of its database."""
    folder = tmp_path_factory.mktemp("mlflow")
    port = free_port()
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "AWS_ENDPOINT_URL": s3.meta.endpoint_url}
    with postgresql(folder / "postgres.log") as database:
        command = [
            "mlflow",
            "server",
            "--backend-store-uri",
            database,
            "--artifacts-destination",
            "s3://team/artifacts",
        ]
        command += ["--host", "127.0.0.1", "--port", port, "--workers", 1]
        with running(command, folder / "log", f"http://127.0.0.1:{port}/health", cwd=folder, env=environment):
            yield f"http://127.0.0.1:{port}", database


@pytest.fixture
def shared(server, url, monkeypatch):
    """The registry on that server."""
    monkeypatch.setenv("TVEC_STORE", "s3://team/shared-store")
    monkeypatch.setenv("TVEC_REGISTRY", server[0])
    return Registry()


@pytest.fixture
def page():
    """Headless Chromium, which can reach nothing but loopback."""
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium")
    assert program, "Install Chromium."
    with sync_playwright() as playwright:
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(
            executable_path=program, args=["--disable-quic", "--no-proxy-server", rules]
        )
        yield browser.new_page(viewport={"width": 1400, "height": 1000})
        browser.close()
