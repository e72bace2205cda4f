"""Commands that share a registry and look after it."""

import os
import sys
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from registry.cli.shell import Base, Domain, Json, Query, Variant, Where, emit, megabytes, opened
from registry.cli.versions import print_versions
from registry.errors import InputError, say

Url = Annotated[str, Argument(help="s3://bucket/prefix")]
Ours = Annotated[bool, Option("--ours", help="Where both changed a period, the local choice wins.")]
Theirs = Annotated[bool, Option("--theirs", help="Where both changed a period, the remote choice wins.")]
Host = Annotated[str, Option(help="The address to listen on.")]
Port = Annotated[int, Option(help="The port to listen on.", min=1, max=65535)]


def push(
    url: Url,
    ours: Ours = False,
    theirs: Theirs = False,
    repair: Annotated[bool, Option("--repair", help="Hash what is there, and replace what is damaged.")] = False,
    registry: Where = None,
    as_json: Json = False,
) -> None:
    """Publish the registry to S3."""
    done = opened(registry).push(url, prefer=_prefer(ours, theirs), repair=repair)
    emit(
        as_json,
        done._asdict(),
        f"Uploaded {done.objects} objects ({megabytes(done.bytes)}); {done.versions} versions changed.",
    )


def pull(
    url: Url,
    query: Query = None,
    ours: Ours = False,
    theirs: Theirs = False,
    domain: Domain = None,
    base: Base = None,
    variant: Variant = None,
    registry: Where = None,
    as_json: Json = False,
) -> None:
    """Fetch a pushed registry, or only what one query needs."""
    done = opened(registry).pull(url, query, prefer=_prefer(ours, theirs), domain=domain, base=base, variant=variant)
    emit(
        as_json,
        done._asdict(),
        f"Downloaded {done.objects} objects ({megabytes(done.bytes)}); {done.versions} versions changed.",
    )


def verify(registry: Where = None, as_json: Json = False) -> None:
    """Hash every kept object, and name those that are damaged."""
    problems = opened(registry).verify()
    lines = [f"{', '.join(p.affects) or 'The catalog'} (object {p.object}): {p.problem}" for p in problems]
    emit(
        as_json,
        {"ok": not problems, "problems": [p._asdict() for p in problems]},
        "\n".join(lines) or "All is whole.",
    )
    if problems:
        raise Exit(1)


def gc(
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be freed.")] = False,
    registry: Where = None,
    as_json: Json = False,
) -> None:
    """Delete the objects of retired versions, and what interrupted commands left."""
    freed = opened(registry).gc(dry_run=dry_run)
    text = f"{'Would free' if dry_run else 'Freed'} {megabytes(freed.bytes)} in {len(freed.files)} files."
    emit(as_json, {**freed._asdict(), "dry_run": dry_run}, text)


def recover(registry: Where = None, as_json: Json = False) -> None:
    """Bring back from the store whatever MLflow has lost, or had edited."""
    print_versions(opened(registry).recover(), as_json)


def ui(
    host: Host = "127.0.0.1",
    port: Port = 5000,
    allowed_hosts: Annotated[str | None, Option(help="For MLflow: the names that it may be opened by.")] = None,
    cors_allowed_origins: Annotated[str | None, Option(help="For MLflow: the same, as origins.")] = None,
    registry: Where = None,
) -> None:
    """Browse runs and vectors in the MLflow UI."""
    from registry.catalog.folder import FolderCatalog
    from registry.tracker import Tracker

    location = opened(registry)._location
    if not isinstance(location.catalog, FolderCatalog):
        raise InputError(f"{location} is not a folder. An MLflow server is its own UI; pull a pushed registry first.")
    if not location.catalog.database.exists() and location.read().index.versions:
        opened(registry).recover()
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


def _prefer(ours: bool, theirs: bool) -> Literal["ours", "theirs"] | None:
    if ours and theirs:
        raise InputError("Give --ours or --theirs, not both.")
    return "ours" if ours else "theirs" if theirs else None
