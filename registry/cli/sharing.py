"""Commands that share a registry and look after it."""

import os
import sys
from typing import Annotated, Any

from typer import Argument, Option

from registry.cli.options import AnySeries, DryRun, Host, Opened, Port, Query
from registry.cli.shell import Printed, megabytes
from registry.cli.versions import listed
from registry.errors import InputError, say

Url = Annotated[str, Argument(help="s3://bucket/prefix")]


def _prefer(
    ours: Annotated[bool, Option("--ours", help="In a conflict, the local choice wins.")] = False,
    theirs: Annotated[bool, Option("--theirs", help="In a conflict, the remote choice wins.")] = False,
) -> str | None:
    if ours and theirs:
        raise InputError("Give --ours or --theirs, not both.")
    return "ours" if ours else "theirs" if theirs else None


Prefer = Annotated[Any, _prefer]


def push(
    url: Url,
    prefer: Prefer,
    registry: Opened,
    repair: Annotated[bool, Option("--repair", help="Hash what is there, and replace what is damaged.")] = False,
) -> Printed:
    """Publish the registry to S3."""
    return _moved("Uploaded", registry.push(url, prefer=prefer, repair=repair))


def pull(url: Url, prefer: Prefer, series: AnySeries, registry: Opened, query: Query = None) -> Printed:
    """Fetch a pushed registry, or only what one query needs."""
    return _moved("Downloaded", registry.pull(url, query, prefer=prefer, **series))


def _moved(verb: str, done: Any) -> Printed:
    text = f"{verb} {done.objects} objects ({megabytes(done.bytes)}); {done.versions} versions changed."
    return Printed(done._asdict(), text)


def verify(registry: Opened) -> Printed:
    """Hash every kept object, and name those that are damaged."""
    problems = registry.verify()
    lines = [f"{', '.join(p.affects) or 'The catalog'} (object {p.object}): {p.problem}" for p in problems]
    fields = {"ok": not problems, "problems": [p._asdict() for p in problems]}
    return Printed(fields, "\n".join(lines) or "All is whole.", 1 if problems else 0)


def gc(registry: Opened, dry_run: DryRun = False) -> Printed:
    """Delete retired versions, superseded ones but the latest three, and what interrupted commands left."""
    freed = registry.gc(dry_run=dry_run)
    text = f"{'Would free' if dry_run else 'Freed'} {megabytes(freed.bytes)} in {len(freed.files)} files."
    return Printed({**freed._asdict(), "dry_run": dry_run}, text)


def recover(registry: Opened) -> Printed:
    """Bring back from the store whatever MLflow has lost, or had edited."""
    return listed(registry.recover())


def ui(
    registry: Opened,
    host: Host = "127.0.0.1",
    port: Port = 5000,
    allowed_hosts: Annotated[str | None, Option(help="For MLflow: the names that it may be opened by.")] = None,
    cors_allowed_origins: Annotated[str | None, Option(help="For MLflow: the same, as origins.")] = None,
) -> None:
    """Browse runs and vectors in the MLflow UI."""
    from registry.catalog.folder import FolderCatalog
    from registry.operations.tracker import Tracker

    location = registry._location
    if not isinstance(location.catalog, FolderCatalog):
        raise InputError(f"{location} is not a folder. An MLflow server is its own UI; pull a pushed registry first.")
    if not location.catalog.database.exists() and location.read().index.versions:
        registry.recover()
    location.read()
    say(f"The MLflow UI is starting.\nModels: http://{host}:{port}/#/models")
    for domain, page in Tracker(location.catalog).report_pages().items() if location.catalog.database.exists() else ():
        say(f"The report of {domain}: http://{host}:{port}/{page}")
    command = [
        "mlflow",
        "server",
        "--backend-store-uri",
        location.catalog.uri,
        "--host",
        host,
        "--port",
        str(port),
    ]
    # By default MLflow starts 16 processes, and a folder for artifacts wherever it is run.
    command += ["--workers", "1", "--no-serve-artifacts", "--default-artifact-root", "tvec://runs/"]
    command += [f"--allowed-hosts={allowed_hosts}"] if allowed_hosts else []
    command += [f"--cors-allowed-origins={cors_allowed_origins}"] if cors_allowed_origins else []
    environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", **os.environ}
    os.execve(sys.executable, [sys.executable, "-m", *command], environment)
