"""MLflow's client, as we use it: impatient, quiet, and with errors that say what to do."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from registry.errors import RefusedError, StoreError, explaining_a_full_disk, gist


def client_for(uri: str) -> Any:
    """An MLflow client that gives up soon, and says little."""
    # MLflow's default is to retry an unreachable server for four minutes.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "1")
    from mlflow import MlflowClient

    # These log a traceback for each error that they also raise.
    for chatty in ("mlflow.store", "alembic"):
        logging.getLogger(chatty).setLevel(logging.CRITICAL)
    client = MlflowClient(uri, uri)
    if uri.startswith("sqlite:"):
        # MLflow pools connections by URI for the whole process. They would follow a moved or deleted file.
        for part in (client._tracking_client, client._get_registry_client()):
            part.store.engine.dispose()
    return client


def without_password(uri: str) -> str:
    """An address, as messages give it."""
    return re.sub(r"(?<=://)[^/]*@", "", uri)


@contextmanager
def explained(uri: str) -> Iterator[None]:
    """Turn MLflow's errors into ours."""
    from mlflow.exceptions import MlflowException

    shown = without_password(uri)
    try:
        with explaining_a_full_disk():
            yield
    except MlflowException as error:
        if "out-of-date database schema" in str(error):
            raise StoreError(
                f"The database {shown} is from another release of MLflow. Back it up, then run "
                f"`mlflow db upgrade {shown}`. Reading works as it is."
            ) from None
        if "Max retries exceeded" in str(error) and "Connection" in str(error):
            raise StoreError(f"The MLflow server {shown} cannot be reached. Check the URL and the network.") from None
        cause = RefusedError if error.error_code == "INVALID_PARAMETER_VALUE" else StoreError
        raise cause(f"MLflow at {shown} failed: {gist(error).replace(uri, shown)}") from None


def paged(search: Callable[..., Any]) -> Iterator[Any]:
    """Every result of a search that MLflow answers in pages."""
    token = None
    while True:
        page = search(page_token=token)
        yield from page
        if not (token := page.token):
            return


def create_tables(uri: str) -> None:
    """Have MLflow make a new SQLite database, which the caller flushes. Each of its many migrations would do so too."""
    from sqlalchemy import Engine, event

    def unflushed(connection: Any) -> None:
        if ".partial-" in str(connection.engine.url):
            connection.connection.execute("PRAGMA synchronous = OFF")

    event.listen(Engine, "engine_connect", unflushed)
    try:
        client_for(uri).search_registered_models(max_results=1)
    finally:
        event.remove(Engine, "engine_connect", unflushed)
