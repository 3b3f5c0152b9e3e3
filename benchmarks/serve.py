"""16 clients on loopback, a quarter of which hang up mid-stream: `serve`, then llama-server."""

import argparse
import http.client
import itertools
import json
import random
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import ggufsmith
import models
from common import GGUFSMITH, native_tool, print_header, print_row
from ggufsmith.machine import thread_count

CLIENTS, HOST = 16, "127.0.0.1"
PROMPTS = 48  # used in turn, so a prompt has left either server's cache before it comes again
ANSWER_TOKENS, HANG_UP_AFTER = 64, 8
CONTEXT = 512
PROSE = Path(__file__).parents[1] / "fixtures" / "prose.txt"


class Exchange(NamedTuple):
    prompt: str
    text: str
    tokens: int
    first_token: float  # seconds


def make_prompts():
    words, rng = PROSE.read_text().split(), random.Random(0)
    return [" ".join(rng.choices(words, k=rng.randrange(20, 140))) for _ in range(PROMPTS)]


@contextmanager
def started(command):
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    arguments = list(map(str, [*command, "--host", HOST, "--port", port]))
    server = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while not healthy(port):
            if server.poll() is not None:
                sys.exit(f"{' '.join(arguments)} ended before it answered")
            time.sleep(0.1)
        yield server.pid, port
    finally:
        server.kill()
        server.wait()


def healthy(port):
    with suppress(OSError), closing(http.client.HTTPConnection(HOST, port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200


def exchange(port, prompt, hangs_up):
    request = {"prompt": prompt, "max_tokens": ANSWER_TOKENS, "temperature": 0, "ignore_eos": True}
    request |= {"stream": True, "stream_options": {"include_usage": True}}
    began, pieces, first_token = time.perf_counter(), [], None
    with closing(http.client.HTTPConnection(HOST, port, timeout=120)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(request), headers)
        with connection.getresponse() as response:
            for line in response:
                if not line.startswith(b"data: {"):
                    continue
                chunk = json.loads(line.removeprefix(b"data: "))
                first_token = first_token or time.perf_counter() - began
                pieces += [choice["text"] for choice in chunk["choices"]]
                if hangs_up and len(pieces) == HANG_UP_AFTER:
                    return Exchange(prompt, "".join(pieces), len(pieces), first_token)
                if usage := chunk.get("usage"):
                    return Exchange(
                        prompt, "".join(pieces), usage["completion_tokens"], first_token
                    )
    raise OSError(f"the answer broke off (HTTP {response.status})")


def resident_megabytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmRSS:")[2].split()[0]) / 1000


def load_test(name, command, prompts, seconds):
    turns, exchanges, errors = itertools.cycle(prompts), [], []

    def client(number):
        while time.perf_counter() < began + seconds and len(errors) < 100:
            try:
                exchanges.append(exchange(port, next(turns), hangs_up=number % 4 == 0))
            except (OSError, KeyError, ValueError, http.client.HTTPException) as error:
                errors.append(error)

    with started(command) as (pid, port), ThreadPoolExecutor(CLIENTS) as pool:
        began, memory = time.perf_counter(), []
        clients = pool.map(client, range(CLIENTS))
        for _ in range(4):
            time.sleep(seconds / 4)
            memory.append(f"{resident_megabytes(pid):.0f}")
        list(clients)
        rate = sum(each.tokens for each in exchanges) / (time.perf_counter() - began)
    waits = statistics.quantiles([each.first_token for each in exchanges], n=20)
    first_token = f"{waits[9]:.2f} s, {waits[18]:.2f} s"
    print_row(name, len(exchanges), len(errors), f"{rate:.0f}", first_token, ", ".join(memory))
    return exchanges, errors, rate


def wrong_answers(path, prompts, exchanges):
    """Those that are not what their prompt gets alone, or after a hang-up the start of it."""
    with ggufsmith.load(path, parallel=1) as model:
        results = model.generate(prompts, max_tokens=ANSWER_TOKENS, temperature=0, ignore_eos=True)
    alone = {prompt: result.text for prompt, result in zip(prompts, results, strict=True)}
    return sum(
        each.text != alone[each.prompt][: None if each.tokens == ANSWER_TOKENS else len(each.text)]
        for each in exchanges
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smollm2", choices=["smollm2", "1b"])
    parser.add_argument("--type", default="Q8_0")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--flash-attention", default="on", help="llama-server's: on or off")
    args = parser.parse_args()
    path, prompts, threads = models.gguf(args.model, args.type), make_prompts(), thread_count()
    ours = [*GGUFSMITH, "serve", path, "--threads", threads, "--parallel", CLIENTS]
    ours += ["--draft", "none"]  # as theirs
    theirs = [native_tool("llama-server"), "-m", path, "-t", threads, "-np", CLIENTS]
    theirs += ["-c", CLIENTS * CONTEXT, "--cache-ram", 0, "-fa", args.flash_attention]

    print_header(
        "Server", "Requests", "Errors", "Tokens/s", "First token: median, 95%", "MB each quarter"
    )
    exchanges, errors, rate = load_test("ggufsmith", ours, prompts, args.seconds)
    *_, their_rate = load_test("llama-server", theirs, prompts, args.seconds)
    wrong = wrong_answers(path, prompts, exchanges)
    print(f"\nThroughput ratio {rate / their_rate:.2f}; {wrong} of our answers were wrong")
    if errors or wrong:
        sys.exit(f"errors: {errors[:3]}")


if __name__ == "__main__":
    main()
