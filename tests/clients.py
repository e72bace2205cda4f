"""Applications that run in this process, and OpenAI's client for them."""

import threading
from contextlib import contextmanager

import openai
import uvicorn

from benchmarks.servers import free_port, wait_for
from pipelines.serving.http import ImpatientProtocol


@contextmanager
def serving(application):
    """Gives the URL of an application that runs in this process."""
    config = uvicorn.Config(application, "127.0.0.1", free_port(), http=ImpatientProtocol, log_level="error")
    running = uvicorn.Server(config)
    (thread := threading.Thread(target=running.run)).start()
    try:
        wait_for(lambda: running.started)
        yield f"http://127.0.0.1:{running.config.port}"
    finally:
        running.should_exit = True
        thread.join()


@contextmanager
def client_of(application):
    with serving(application) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield client
