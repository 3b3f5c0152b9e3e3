"""One client never holds up the rest."""

import http.client
import json
import os
import shutil
import socket
import threading
from contextlib import ExitStack, closing

import h11
import pytest

from ggufsmith.serve import connections, intake
from ggufsmith.text.merging import Merger
from support.serving import ask, send, sequences, serving
from support.tiny import tiny
from support.waiting import wait_for

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
SMALL = b'{"prompt": "Hi", "max_tokens": 2}'
ENDLESS = {"prompt": "Hi", "max_tokens": 250, "ignore_eos": True}
LETTERS = "abcdefghij" * 190_000


@pytest.fixture(scope="module")
def roomy():
    with serving(max_body=2_000_000, max_queue=60) as client:
        yield client


def connected(client, data=b""):
    connection = socket.socket()
    connection.settimeout(60)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect((client.base_url.host, client.base_url.port))
    connection.sendall(data)
    return connection


def head(length):
    lines = f"POST {COMPLETE} HTTP/1.1", "Host: a", "Authorization: Bearer secret"
    return "\r\n".join([*lines, f"Content-Length: {length}", "", ""]).encode()


def said(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (COMPLETE, {"prompt": [1] * 600_000 + [None]}, "context of 256"),
        (COMPLETE, {"prompt": [[1], [None] * 300_000]}, "context of 256"),
        (COMPLETE, {"prompt": [[]] * 400_000}, "400,002 lists and objects"),
        (COMPLETE, {"prompt": [""] * 400_000}, "limit of 64"),
        (COMPLETE, {"prompt": ["\\", '"[{' * 200_000]}, "context of 256"),
        (COMPLETE, {"prompt": ["a"] * 60, "n": 10**4299}, "n: "),
        (COMPLETE, {"prompt": LETTERS}, "context of 256"),
        (COMPLETE, {"prompt": [LETTERS[:30_000]] * 60}, "context of 256"),
        (COMPLETE, {"prompt": "a", "stop": [0] * 600_000}, "at most 64"),
        (COMPLETE, {"prompt": "a", "logit_bias": dict.fromkeys(range(99_000))}, "logit_bias"),
        (COMPLETE, {"prompt": "a"} | dict.fromkeys(range(99_000)), "fields"),
        (CHAT, {"messages": [{}] * 40_000}, "context of 256"),
        (CHAT, said("a") | {"guided_choice": ["a"] * 150_000}, "at most 10000"),
        (CHAT, said(LETTERS), "context of 256"),
        (CHAT, said([{"text": LETTERS}]), "context of 256"),
        (CHAT, said([0] * 600_000), "content"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_far_too_large_is_refused_unread(roomy, monkeypatch, path, body, cause):
    sizes, encode = [], Merger.encode
    monkeypatch.setattr(Merger, "encode", lambda self, t: sizes.append(len(t)) or encode(self, t))
    status, answer = ask(roomy, path, json.dumps(body))
    assert status == 400 and cause in answer["error"]["message"]
    assert sum(sizes) < 20_000


def test_a_large_body_holds_up_no_small_one_and_is_dropped_with_its_client(roomy, monkeypatch):
    begun, go_on, encode = [], threading.Event(), Merger.encode

    def slow(self, text):
        if len(text) > 1000:
            begun.append(text)
            go_on.wait(60)
        return encode(self, text)

    monkeypatch.setattr(Merger, "encode", slow)
    large = json.dumps({"prompt": LETTERS})
    first = send(roomy, COMPLETE, large)
    wait_for(lambda: begun)
    for _ in range(3):
        send(roomy, COMPLETE, large).close()
    assert ask(roomy, COMPLETE, SMALL)[0] == 200
    assert sequences(roomy) == 0
    go_on.set()
    with closing(first):
        assert first.getresponse().status == 400
    assert ask(roomy, COMPLETE, large)[0] == 400
    assert len(begun) == 2


def test_half_sent_bodies_hold_bounded_memory_and_no_small_request(monkeypatch):
    monkeypatch.setattr(intake, "MOST_LARGE_BODIES", 1)
    large, taken_in = SMALL + b" " * 60_000, intake.Intake(100_000)
    monkeypatch.setattr("ggufsmith.serve.app.Intake", lambda max_body: taken_in)
    with serving(max_body=100_000) as client:
        with connected(client, head(100_000) + b" " * 99_000):
            wait_for(lambda: taken_in._room < 20_000)  # before that, either body could be refused
            assert ask(client, COMPLETE, large)[0] == 429
            assert ask(client, COMPLETE, SMALL)[0] == 200
        wait_for(lambda: ask(client, COMPLETE, large)[0] == 200)


def test_the_largest_n_leaves_room_for_another_request(roomy, gate):
    with closing(send(roomy, COMPLETE, json.dumps(ENDLESS | {"n": 64}))):
        gate.permits.release(2)
        wait_for(lambda: len(gate.batches) == 3)
        with closing(send(roomy, COMPLETE, SMALL)) as small:
            wait_for(lambda: sequences(roomy) == 65)
            gate.permits.release(3)
            assert small.getresponse().status == 200
    wait_for(lambda: sequences(roomy) == 0)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_never_reads_is_dropped(roomy, monkeypatch, stream):
    monkeypatch.setattr(connections, "UNREAD_SECONDS", 0.05)
    dropped, drop = [], connections.Connection.drop
    monkeypatch.setattr(connections.Connection, "drop", lambda self: dropped.append(drop(self)))
    body = json.dumps(ENDLESS | {"n": 12, "logprobs": 20, "stream": stream}).encode()
    with connected(roomy, head(len(body)) + body):
        wait_for(lambda: dropped and sequences(roomy) == 0)


def test_a_finished_answer_waits_for_a_slow_reader(roomy, monkeypatch):
    monkeypatch.setattr(connections, "PATIENCE", 1e6)
    checks, check = [], connections.drop_stalled
    monkeypatch.setattr("ggufsmith.serve.server.drop_stalled", lambda c: checks.append(check(c)))
    body = json.dumps(ENDLESS | {"n": 12, "logprobs": 20}).encode()
    with connected(roomy, head(len(body)) + body) as connection:
        (response := http.client.HTTPResponse(connection)).begin()
        monkeypatch.setattr(connections, "UNREAD_SECONDS", 0.05)
        checks.clear()
        wait_for(lambda: len(checks) > 2)
        assert len(json.load(response)["choices"]) == 12


def test_a_client_that_goes_after_sending_more_frees_its_place(roomy, gate):
    with connected(roomy, head(len(SMALL)) + SMALL) as connection:
        wait_for(lambda: gate.batches)
        connection.sendall(b"\r\n" * 500_000)
    wait_for(lambda: sequences(roomy) == 0)


@pytest.mark.parametrize(("later", "answers"), [(3, 4), (3000, 1)])
def test_early_requests_are_answered_or_their_connection_is_closed(roomy, gate, later, answers):
    request = head(len(SMALL)) + SMALL
    with connected(roomy, request) as connection:
        wait_for(lambda: gate.batches)
        connection.sendall(request * later + b"GET /absent HTTP/1.0\r\n\r\n")
        for _ in range(50):  # each gives the event loop a turn to read
            sequences(roomy)
        gate.open()
        assert connection.makefile("rb").read().count(b"200 OK") == answers


def test_a_body_is_parsed_a_little_at_a_time(roomy, monkeypatch):
    sizes, receive = [], h11.Connection.receive_data
    monkeypatch.setattr(
        h11.Connection, "receive_data", lambda c, data: sizes.append(len(data)) or receive(c, data)
    )
    assert ask(roomy, COMPLETE, SMALL + b" " * 1_000_000)[0] == 200
    assert 0 < max(sizes) <= 1 << 14


@pytest.mark.parametrize("sent", [b"", b"POST /v1/comp", head(100), head(100) + b"{"])
def test_a_silent_client_is_dropped(roomy, monkeypatch, sent):
    monkeypatch.setattr(connections, "SILENT_SECONDS", 0.2)
    with connected(roomy, sent) as connection:
        assert connection.recv(1) == b""


def test_a_client_that_only_trickles_is_dropped_and_one_that_waits_is_not(roomy, gate, monkeypatch):
    monkeypatch.setattr(connections, "SILENT_SECONDS", 1)
    with closing(send(roomy, COMPLETE, SMALL)) as waiting:
        wait_for(lambda: gate.batches)
        with connected(roomy, head(1_000_000)) as trickling, pytest.raises(ConnectionError):
            wait_for(lambda: not trickling.send(b" "))
        gate.open()
        assert waiting.getresponse().status == 200


def test_past_the_most_connections_the_idle_ones_make_way(roomy, gate, monkeypatch):
    monkeypatch.setattr(connections, "MOST_CONNECTIONS", 8)
    with closing(send(roomy, COMPLETE, SMALL)) as waiting, ExitStack() as stack:
        wait_for(lambda: gate.batches)
        idle = [stack.enter_context(connected(roomy)) for _ in range(30)]
        assert sequences(roomy) == 1
        idle[0].settimeout(5)  # well before it would be dropped for its silence
        assert idle[0].recv(1) == b""
        gate.open()
        assert waiting.getresponse().status == 200


def test_every_choice_of_a_large_answer_has_the_prompts_logprobs(roomy):
    body = {"prompt": [[5] * 200, [6, 7] * 90], "max_tokens": 0, "echo": True, "logprobs": 20}
    alone = ask(roomy, COMPLETE, json.dumps(body))[1]["choices"]
    several = ask(roomy, COMPLETE, json.dumps(body | {"n": 3}))[1]["choices"]
    assert several == [alone[i // 3] | {"index": i} for i in range(6)]


def test_health_fails_once_the_file_is_written_to(tmp_path):
    shutil.copy(tiny().gguf(), path := tmp_path / "model.gguf")
    os.utime(path, (1e9, 1e9))
    with serving(path) as client:
        shutil.copy(tiny("gemma2").gguf(), path)
        for status, answer in ask(client, "/health"), ask(client, COMPLETE, SMALL):
            assert status == 503
            assert answer["error"]["message"].startswith("the model: the file changed")
