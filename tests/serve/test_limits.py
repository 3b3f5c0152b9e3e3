"""Refusals, the queue, clients that leave, and the command itself."""

import json
import re
import signal
import socket
import subprocess
import sys

import openai
import pytest

from ggufsmith.runtime.backends.cpu import CpuBackend
from support.command import attempt, refusal
from support.serving import ask, send, sequences
from support.tiny import IDS, tiny
from support.waiting import wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions

LONG = {"model": "tiny", "max_tokens": 200, "extra_body": {"ignore_eos": True}}


@pytest.mark.parametrize("key", ["wrong", "secre", "secret2"])
def test_the_key_guards_all_but_health(client, key):
    stranger = client.with_options(api_key=key)
    for call in (
        stranger.models.list,
        lambda: stranger.models.retrieve("tiny"),
        lambda: stranger.completions.create(model="tiny", prompt="Hi"),
        lambda: stranger.chat.completions.create(model="tiny", messages=[]),
        lambda: stranger.embeddings.create(model="tiny", input="Hi"),
    ):
        with pytest.raises(openai.AuthenticationError):
            call()
    assert ask(client, "/health", Authorization="") == (200, {"status": "ok", "sequences": 0})


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_context_is_refused_without_naming_the_file(client, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model="tiny", prompt=[5] * 257, stream=stream)
    assert caught.value.code == "context_length_exceeded"
    assert str(tiny().gguf().parent) not in caught.value.message


def test_a_prompt_that_fills_the_context_can_only_be_scored(client):
    request = {"model": "tiny", "prompt": [5] * 256, "echo": True, "logprobs": 0}
    with pytest.raises(openai.BadRequestError, match="fills the context"):
        client.completions.create(**request, max_tokens=1)
    assert len(client.completions.create(**request, max_tokens=0).choices[0].logprobs.tokens) == 256


def test_a_completion_refuses_tools_unless_none_may_be_called(client):
    tools = [{"type": "function", "function": {"name": "now"}}]
    request = {"model": "tiny", "prompt": "Hi", "max_tokens": 1}
    with pytest.raises(openai.BadRequestError, match="tools is not supported"):
        client.completions.create(**request, extra_body={"tools": tools})
    answer = client.completions.create(
        **request, extra_body={"tools": tools, "tool_choice": "none"}
    )
    assert answer.usage.completion_tokens == 1


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "Invalid JSON"),
        (b"[" * 5000, 400, "Invalid JSON"),
        (b"\xff", 400, "Invalid JSON"),
        (b"{}", 400, "prompt"),
        (b'{"prompt": ""}', 400, "empty"),
        (b'{"prompt": []}', 400, "empty"),
        (b'{"prompt": [512]}', 400, "vocabulary"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "temperature"),
        (b'{"prompt": "a", "temperature": "hot"}', 400, "temperature"),
        (b'{"prompt": "a", "logprobs": 21}', 400, "logprobs"),
        (b'{"prompt": "a", "stop": [%s"a"]}' % (b'"a",' * 70), 400, "at most 64"),
        (b'{"prompt": "a", "stop_token_ids": [1]}', 400, "stop_token_ids is not supported"),
        (b'{"prompt": "a", "suffix": "b"}', 400, "suffix is not supported"),
        (b'{"prompt": "a", "n": 1000000000}', 400, "limit of 6"),
        (b" " * 10_001, 413, "10,000 bytes"),
        ([b" " * 6000] * 2, 413, "10,000 bytes"),  # chunked, with no length in the header
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_gets_openais_error_shape(client, body, status, cause):
    got, answer = ask(client, "/v1/completions", body)
    assert (got, set(answer["error"])) == (status, {"message", "type", "param", "code"})
    assert cause in answer["error"]["message"]
    assert sequences(client) == 0


def test_an_unknown_route_gets_it_too(client):
    status, answer = ask(client, "/v1/images", b"{}")
    assert (status, answer["error"]["type"]) == (404, "invalid_request_error")


def test_a_base_model_refuses_chats_and_completes(base_model_client):
    with pytest.raises(openai.BadRequestError, match="no chat template"):
        base_model_client.chat.completions.create(
            model="tiny", messages=[{"role": "user", "content": "Hi"}]
        )
    assert base_model_client.completions.create(model="tiny", prompt="Hi").choices


def test_requests_share_steps_and_a_full_queue_refuses_at_once(client, model, gate):
    prompts = [IDS[start : start + 5] for start in range(6)]
    streams = [client.completions.create(prompt=ids, stream=True, **LONG) for ids in prompts]
    with pytest.raises(openai.RateLimitError):
        client.completions.create(prompt="One too many", **LONG)
    gate.open()
    texts = ["".join(chunk.choices[0].text for chunk in stream) for stream in streams]
    assert max(len(batch.runs) for batch in gate.batches) == 4
    assert texts == [model.generate(ids, max_tokens=200, ignore_eos=True).text for ids in prompts]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place(client, gate, stream):
    body = {"prompt": "Hello", "max_tokens": 200, "ignore_eos": True, "n": 6, "stream": stream}
    connection = send(client, "/v1/completions", json.dumps(body))
    gate.permits.release(2)
    wait_for(lambda: len(gate.batches) == 3)
    connection.close()
    wait_for(lambda: sequences(client) == 0)
    gate.open()
    client.completions.create(model="tiny", prompt="Next", max_tokens=1)
    assert len(gate.batches) == 4


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_step_is_reported_and_the_server_goes_on(client, monkeypatch, stream):
    def failing(backend, batch):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(CpuBackend, "step", failing)
        with pytest.raises(openai.APIError, match="MemoryError"):
            list(client.completions.create(model="tiny", prompt="Hi", stream=stream))
    assert client.completions.create(model="tiny", prompt="Hi").choices


def test_the_command_listens_on_loopback_and_ends_quietly_on_ctrl_c():
    command = [sys.executable, "-m", "ggufsmith", "serve", tiny().gguf(), "--port", "0"]
    with subprocess.Popen(
        [*command, "--threads", "1", "--api-key", "read from a file\n"],
        stderr=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/v1", server.stderr.readline())[0]
            with openai.OpenAI(base_url=url, api_key="read from a file") as client:
                assert [model.id for model in client.models.list()] == ["F32"]
                stream = client.completions.create(prompt="Hi", n=100, stream=True, **LONG)
                next(stream)
                server.send_signal(signal.SIGINT)
                with pytest.raises(openai.APIError, match="shutting down"):
                    list(stream)
            listed, stopped = server.stderr.read().splitlines()
            assert "GET /v1/models 200" in listed and "POST /v1/completions 503" in stopped
        finally:
            server.kill()


def test_the_command_says_that_the_cache_grows_and_what_bounds_it(monkeypatch):
    monkeypatch.setattr("ggufsmith.serve.server.Server.run", lambda *_: None)
    monkeypatch.setattr(sys, "setswitchinterval", lambda _: None)
    said = attempt("serve", tiny().gguf(), "--port", 0, "--cache-bytes", "3MB").err
    assert "the KV cache grows as needed, up to 3 MB (--cache-bytes sets this)" in said


def test_the_command_refuses_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in refusal("serve", tiny().gguf(), "--port", taken.getsockname()[1])
