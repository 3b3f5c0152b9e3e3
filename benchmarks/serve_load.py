"""16 ordinary clients of `serve`, beside others that hang up, never read, idle or send too much.

It starts its own server on loopback, and exits with 1 if an ordinary request fails or gets
another answer than it does alone.
"""

import argparse
import http.client
import itertools
import json
import resource
import socket
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import models
from common import GGUFSMITH, print_header, print_row
from ggufsmith.machine import thread_count
from serve import (
    CLIENTS,
    HOST,
    exchange,
    healthy,
    make_prompts,
    resident_megabytes,
    started,
    wrong_answers,
)

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
IDLE_CONNECTIONS, MEMORY_READINGS = 500, 10
LETTERS = "abcdefghij" * 190_000
OVERSIZED = [
    (path, json.dumps(body, separators=(",", ":")).encode())
    for path, body in (
        (COMPLETE, {"prompt": [1] * 990_000 + [None]}),
        (COMPLETE, {"prompt": LETTERS}),
        (COMPLETE, {"prompt": [[]] * 650_000}),
        (COMPLETE, {"prompt": ["ab"] * 390_000}),
        (COMPLETE, {"prompt": "a", "logit_bias": dict.fromkeys(range(140_000))}),
        (COMPLETE, {"prompt": "a", "n": 10**9}),
        (COMPLETE, {"prompt": LETTERS * 3}),
        (CHAT, {"messages": [{}] * 650_000}),
        (CHAT, {"messages": [{"role": "user", "content": LETTERS}]}),
    )
]
# Each of its 144 choices starts with 600 kB about the prompt, so the client is behind at once.
UNREAD = {"prompt": list(range(1000, 1800)), "echo": True, "logprobs": 20, "n": 144}
UNREAD |= {"max_tokens": 2000, "ignore_eos": True, "stream": True}


def connected(port, body=None):
    connection = socket.socket()
    connection.settimeout(120)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect((HOST, port))
    if body:
        data = json.dumps(body).encode()
        head = f"POST {COMPLETE} HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
    return connection


def hang_up(port, turn):
    """In turns: in the middle of an answer, and while a long prompt is being read."""
    if turn % 2:
        exchange(port, "Once upon a time", hangs_up=True)
    else:
        with connected(port, {"prompt": [turn + 100] * 6000}):
            time.sleep(1)
    time.sleep(2)


def never_read(port, turn):
    with connected(port, UNREAD):
        time.sleep(45)


def stay_idle(port, turn):
    with ExitStack() as stack:
        idle = [stack.enter_context(connected(port)) for _ in range(IDLE_CONNECTIONS)]
        for connection in idle:
            connection.recv(1)  # which returns when the server closes it


def send_too_much(port, turn):
    with closing(http.client.HTTPConnection(HOST, port, timeout=120)) as connection:
        connection.request("POST", *OVERSIZED[turn % len(OVERSIZED)])
        if (status := connection.getresponse().status) not in (400, 413):
            raise ValueError(f"an oversized request got {status}")
    time.sleep(0.5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    seconds = parser.parse_args().seconds
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))  # the usual, for the server too
    path, prompts = models.gguf("smollm2", "Q8_0"), make_prompts()
    turns, exchanges, waits, errors, rounds = itertools.cycle(prompts), [], [], [], Counter()

    def ordinary(port, turn):
        exchanges.append(exchange(port, next(turns), hangs_up=False))

    def ask_health(port, turn):
        asked = time.perf_counter()
        if not healthy(port):
            raise ValueError("/health failed")
        waits.append(1000 * (time.perf_counter() - asked))
        time.sleep(0.05)

    def repeat(client):
        while time.perf_counter() < began + seconds and len(errors) < 100:
            try:
                client(port, rounds[client.__name__])
            except (OSError, KeyError, ValueError, http.client.HTTPException) as error:
                errors.append((client.__name__, error))
            rounds[client.__name__] += 1

    clients = [ordinary] * CLIENTS + [ask_health, hang_up, never_read, stay_idle, send_too_much]
    command = [*GGUFSMITH, "serve", path, "--threads", thread_count()]
    with started(command) as (pid, port), ThreadPoolExecutor(len(clients)) as pool:
        began, memory = time.perf_counter(), []
        running = pool.map(repeat, clients)
        for _ in range(MEMORY_READINGS):
            time.sleep(seconds / MEMORY_READINGS)
            memory.append(f"{resident_megabytes(pid):.0f}")
        list(running)

    wrong = wrong_answers(path, prompts, exchanges)
    first = statistics.quantiles([each.first_token for each in exchanges], n=20)
    health = statistics.quantiles(waits, n=100)
    print_header("Figure", "Value")
    print_row("Ordinary requests; failed; wrong", f"{len(exchanges)}; {len(errors)}; {wrong}")
    print_row("First token: median, 95%", f"{first[9]:.2f} s, {first[18]:.2f} s")
    shown = ", ".join(f"{wait:.0f} ms" for wait in (health[49], health[98], max(waits)))
    print_row("`/health`: median, 99%, worst", shown)
    print_row(f"Resident MB, each {seconds / MEMORY_READINGS:g} s", ", ".join(memory))
    print(f"\nRounds of each client: {dict(rounds)}")
    if errors or wrong:
        sys.exit(f"errors: {errors[:3]}")


if __name__ == "__main__":
    main()
