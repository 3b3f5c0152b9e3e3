"""A line for each request."""

import json
import re
import threading

from ggufsmith.serve import request_log
from support.serving import ask, send, sequences, serving
from support.waiting import wait_for

COMPLETE = "/v1/completions"
BODY = json.dumps({"prompt": [5, 6, 7], "max_tokens": 5, "ignore_eos": True})


def test_a_line_has_the_counts_and_none_of_the_text(gate):
    lines = []
    with serving(log=lines.append) as client:
        leaving = send(client, COMPLETE, json.dumps({"prompt": [8]}))
        wait_for(lambda: gate.batches)
        leaving.close()
        wait_for(lambda: sequences(client) == 0 and len(lines) == 2)
        gate.open()
        ask(client, COMPLETE, BODY)
        ask(client, COMPLETE, json.dumps({"prompt": "SECRET", "grammar": "root ::= SECRET"}))
        ask(client, "/%1B[2J?key=SECRET")
    assert [re.sub(r"[\d,]+\.\d+", "X", line[20:]) for line in lines] == [
        "GET /v1/models 200 in X s",
        f"POST {COMPLETE} closed in X s: 1 prompt tokens (0 cached), 0 new",
        f"POST {COMPLETE} 200 in X s: 3 prompt tokens (0 cached), 5 new, the first after X s, "
        "X tokens/s",
        f"POST {COMPLETE} 400 in X s",
        r"GET /\x1b[2J 404 in X s",
    ]


def test_a_log_that_nobody_reads_holds_up_no_request(monkeypatch):
    monkeypatch.setattr(request_log, "_MOST_WAITING", 1)
    read = threading.Event()
    with serving(log=lambda line: read.wait(60)) as client:
        assert [ask(client, COMPLETE, BODY)[0] for _ in range(3)] == [200] * 3
        read.set()
