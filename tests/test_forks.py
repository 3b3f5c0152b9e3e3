"""A forked child can use what its parent loaded, whatever the parent's threads were doing."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import ggufsmith
from ggufsmith import Error, forks
from ggufsmith.container import Tensor, remembering
from ggufsmith.runtime.backends.cpu import CpuBackend
from ggufsmith.runtime.backends.numpy import NumpyBackend
from ggufsmith.text import template, tokenizer
from support.forking import in_child
from support.tiny import IDS, tiny
from support.waiting import wait_for

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
SHARED = {}  # for a pool's workers to inherit


@contextmanager
def another_thread_inside(owner, name, work, until=lambda: False):
    """`work` runs on a thread that stops in `owner.name`, until `until()` or the block's end."""
    original, parent = getattr(owner, name), os.getpid()
    entered, over = threading.Event(), threading.Event()

    def stopping(*arguments):
        if os.getpid() == parent and not entered.is_set():
            entered.set()
            wait_for(lambda: until() or over.is_set())
        return original(*arguments)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(owner, name, stopping)
        outcome = pool.submit(work)
        assert entered.wait(120)
        try:
            yield outcome
        finally:
            over.set()


def a_fork_has_begun():
    if free := forks._forking.acquire(blocking=False):
        forks._forking.release()
    return not free


@pytest.mark.parametrize(("name", "backend"), [("cpu", CpuBackend), ("numpy", NumpyBackend)])
def test_a_fork_in_the_middle_of_another_threads_step(name, backend):
    model = ggufsmith.load(tiny().gguf(), backend=name, threads=2, parallel=1)
    session, expected = model.session(), model.logits(IDS[:9])[-1]
    session.feed(IDS[:5])

    def child():
        kept = session.tokens  # the other thread's call is either whole or undone
        assert kept in (IDS[:5], IDS[:8])
        assert session.feed(IDS[len(kept) : 9]) == pytest.approx(expected, abs=1e-4)
        session.close()
        model.close()

    feed = lambda: session.feed(IDS[5:8])  # noqa: E731
    with another_thread_inside(backend, "step", feed, until=a_fork_has_begun):
        in_child(child)
    assert session.feed(IDS[8:9]) == pytest.approx(expected, abs=1e-4)


def test_a_child_goes_on_with_its_own_stream_and_no_other_threads(model, steps):
    expected = model.generate(IDS[:5], **GREEDY).text
    with ThreadPoolExecutor(1) as pool:
        foreign = pool.submit(model.stream, IDS[:5], **GREEDY).result()
    own = model.stream(IDS[:5], **GREEDY)

    def child():
        steps.clear()
        assert "".join(own) == expected
        assert {len(batch.runs) for batch in steps} == {1}
        with pytest.raises(Error, match="did not survive fork"):
            next(foreign)

    in_child(child)
    assert "".join(own) == "".join(foreign) == expected


def test_a_signal_handler_may_fork_during_its_own_threads_step(model, monkeypatch):
    step, forked = CpuBackend.step, []
    previous = signal.signal(signal.SIGUSR1, lambda *_: forked.append(in_child(lambda: None)))
    monkeypatch.setattr(
        CpuBackend, "step", lambda *a: signal.raise_signal(signal.SIGUSR1) or step(*a)
    )
    model.logits([1])
    signal.signal(signal.SIGUSR1, previous)
    assert forked


def test_a_signal_handler_that_calls_the_model_is_refused(model, monkeypatch):
    previous = signal.signal(signal.SIGUSR1, lambda *_: model.session())
    with monkeypatch.context() as patch, pytest.raises(Error, match="a signal handler called"):
        patch.setattr(CpuBackend, "step", lambda *a: signal.raise_signal(signal.SIGUSR1))
        model.logits([1])
    signal.signal(signal.SIGUSR1, previous)
    assert len(model.logits([1])) == 1


def test_a_fork_while_another_thread_builds_the_tokenizer(model):
    encode = lambda: model.tokenizer.encode("Hello")  # noqa: E731
    with another_thread_inside(tokenizer, "Encoder", encode):
        in_child(encode)


def test_a_fork_while_another_thread_reads_a_remembered_tensor():
    class Reader:
        read = staticmethod(lambda: 7)

    tensor = Tensor("t", (1,), None, None)
    remembered = remembering(1)(lambda tensor: Reader.read())
    with another_thread_inside(Reader, "read", lambda: remembered(tensor)):
        in_child(lambda: remembered(tensor))


def test_a_child_renders_with_a_worker_of_its_own_and_closes_the_parents_pipes():
    def render(text):
        return template.render_template("{{ messages[0].x }}", [{"x": text}], {}, False, "t")

    render("first")
    worker = template._worker._process

    def child():
        assert worker.stdin.closed and worker.stdout.closed
        assert render("child") == "child"
        template._worker.stop()

    with another_thread_inside(
        template._worker, "_exchange", lambda: render("parent"), until=a_fork_has_begun
    ) as outcome:
        in_child(child)
    assert (outcome.result(), render("last")) == ("parent", "last")
    assert template._worker._process is worker


def complete(prompt):
    return SHARED["model"].generate(prompt, **GREEDY)


def test_a_pool_inherits_a_model_and_refuses_to_send_one(model, monkeypatch):
    monkeypatch.setitem(SHARED, "model", model)
    prompts = [IDS[:5], IDS[5:9], IDS[9:]]
    expected = list(map(complete, prompts))
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map_async(complete, prompts).get(120) == expected
        with pytest.raises(Error, match=r"a Model cannot be pickled.*load it in each process"):
            pool.map_async(model.generate, prompts).get(120)
    for each in model.session(), model.stream(IDS):
        with pytest.raises(Error, match="cannot be pickled"):
            pickle.dumps(each)


def test_a_child_converts_and_exits_normally_and_the_parent_goes_on(tmp_path):
    script = """if True:
        import os, signal, sys, ggufsmith
        from ggufsmith.convert import convert
        path, folder, out = sys.argv[1:]
        model = ggufsmith.load(path, threads=2)
        before = model.logits([1, 5, 6])
        convert(folder, out + "/parent.gguf", type="Q8_0")
        if not (child := os.fork()):
            signal.alarm(60)
            convert(folder, out + "/child.gguf", type="Q8_0")
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0 and (model.logits([1, 5, 6]) == before).all()
    """
    command = [sys.executable, "-c", script, tiny().gguf(), tiny().folder, tmp_path]
    subprocess.run(command, check=True, timeout=120)
    assert (tmp_path / "child.gguf").read_bytes() == (tmp_path / "parent.gguf").read_bytes()
