"""What is built on a back end works on this one: generation, sessions, calibration, the server."""

import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

import numpy as np
import pytest

import ggufsmith
from ggufsmith.calibrate.imatrix import read_imatrix
from support.command import succeed
from support.measures import mean_kl
from support.running import file_logits
from support.tiny import FIXTURES, IDS, tiny

PROMPTS = [IDS[:5], IDS[5:30], IDS[30:]]
GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}


def test_prompts_in_a_batch_continue_as_on_the_reference(one_target, path):
    with ggufsmith.load(path, backend="numpy") as model:
        expected = [model.generate(prompt, **GREEDY).tokens for prompt in PROMPTS]
    with ggufsmith.load(path, **one_target.options()) as model:
        assert [result.tokens for result in model.generate(PROMPTS, **GREEDY)] == expected


def test_a_session_rewinds_forks_and_resumes(one_target, path, truth, tmp_path):
    with ggufsmith.load(path, **one_target.options()) as model:
        session = model.session()
        session.feed([*IDS[:40], 7, 7, 7])
        session.rewind(40)
        session.save(tmp_path / "saved")
        for each in (session.fork(), model.session(tmp_path / "saved"), session):
            assert (kl := mean_kl(truth[-1], each.feed(IDS[40:]))) < 1e-4, kl


@pytest.mark.parametrize("name", ["opt", "nemotron"])
def test_calibration_and_perplexity_agree_with_the_reference(one_target, path, tmp_path):
    text, measured = ("--text", FIXTURES / "prose.txt", "--context", 64), []
    for where in (("--backend", "numpy"), ("--backend", "ggml", "--device", one_target.device)):
        succeed("calibrate", path, *text, *where, "-o", tmp_path / where[1])
        report = json.loads(succeed("perplexity", path, *text, *where, "--json"))
        measured.append(read_imatrix(tmp_path / where[1]) | {"perplexity": report["perplexity"]})
    exact, ours = measured
    assert exact.keys() == ours.keys()
    for key, values in exact.items():
        np.testing.assert_allclose(ours[key], values, rtol=5e-3, atol=1e-4, err_msg=key)


def test_error_feedback_gains_as_much_as_on_the_reference(one_target, tmp_path):
    model, losses = tiny("opt"), []
    for where in (("--backend", "numpy"), ("--backend", "ggml", "--device", one_target.device)):
        options = "-t", "Q4_1", "--calibrate", FIXTURES / "prose.txt", "-o", tmp_path / where[1]
        succeed("convert", model.folder, *options, *where)
        losses.append(mean_kl(model.logits(), file_logits(tmp_path / where[1], IDS)))
    assert losses[1] < 1.3 * losses[0]


def test_the_server_answers_requests_that_share_steps(one_target, path):
    from ggufsmith.serve.app import ServerConfig
    from ggufsmith.serve.server import Server, base_url, listen

    def complete(prompt):
        body = json.dumps({"model": "tiny", "prompt": prompt, "max_tokens": 6, "temperature": 0})
        headers = {"Content-Type": "application/json"}
        with urlopen(Request(f"{base_url(listener)}/completions", body.encode(), headers)) as reply:
            return json.load(reply)["choices"][0]["text"]

    with ggufsmith.load(path, backend="numpy") as model:
        expected = [model.generate(prompt, max_tokens=6, temperature=0).text for prompt in PROMPTS]
    with (
        ggufsmith.load(path, **one_target.options()) as model,
        listen("127.0.0.1", 0, None) as listener,
    ):
        server = Server(
            model, ServerConfig(name="tiny", api_key=None, max_queue=4, max_body=10_000)
        )
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with ThreadPoolExecutor(len(PROMPTS)) as clients:
                assert list(clients.map(complete, PROMPTS)) == expected
        finally:
            server.should_exit = True
            thread.join()


def test_ctrl_c_ends_a_long_step_on_the_cpu_and_harms_nothing(one_target, path, truth):
    from ggufsmith.runtime.backends.ggml.plan import Plan

    run, endings = Plan.run, []

    def run_once_interrupted(plan, *arguments):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        for _ in range(10_000):
            if model._engine.backend._interrupter._flag.value:
                break
            time.sleep(0.001)
        try:
            run(plan, *arguments)
        except ggufsmith.Error:
            endings.append("aborted")

    with ggufsmith.load(path, backend="ggml", device="cpu") as model:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Plan, "run", run_once_interrupted)
            model.logits(IDS)
        assert endings == ["aborted"]
        assert mean_kl(truth, model.logits(IDS)) < 1e-4
