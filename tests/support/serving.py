"""A server in this process, and plain requests to it."""

import http.client
import json
import threading
from contextlib import contextmanager

import openai

import ggufsmith
from ggufsmith.serve.app import ServerConfig
from ggufsmith.serve.server import Server, base_url, listen
from support.tiny import tiny


@contextmanager
def serving(path=None, **settings):
    """A client of a server on loopback, with room for four sequences and two that wait.
    Its `served` is the model."""
    config = ServerConfig("tiny", "secret", **{"max_queue": 2, "max_body": 10_000} | settings)
    model = ggufsmith.load(path or tiny().gguf(), threads=1, parallel=4)
    with model, listen("127.0.0.1", 0, config.api_key) as listener:
        server = Server(model, config)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with openai.OpenAI(
                base_url=base_url(listener), api_key="secret", max_retries=0
            ) as client:
                client.models.list()
                client.served = model
                yield client
        finally:
            server.should_exit = True
            thread.join()


def send(client, path, body=None, method=None, **headers):
    """A connection with a request under way; for what the `openai` client would not send."""
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port)
    headers = {"Authorization": "Bearer secret"} | headers
    connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
    return connection


def ask(client, path, body=None, **headers):
    connection = send(client, path, body, **headers)
    response = connection.getresponse()
    answer = response.status, json.load(response)
    connection.close()
    return answer


def sequences(client):
    return ask(client, "/health", Authorization="")[1]["sequences"]
