"""Streaming from a Hub that drops, stalls, garbles, limits, redirects and moves on."""

import random
import signal
import threading
import time
from email.utils import formatdate
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from ggufsmith.checkpoint.remote import ranges, retries
from ggufsmith.checkpoint.remote.retries import seconds_asked
from ggufsmith.container import read_gguf
from ggufsmith.convert import convert
from ggufsmith.errors import Error, TransientError
from support import mock_hub
from support.edits import load_state, with_state
from support.streamed import CHUNK, REPO, WEIGHTS, assert_as_downloaded, contents, faults
from support.tiny import tiny


def assert_refused(tmp_path, cause, kind=Error):
    with pytest.raises(kind, match=cause):
        contents(tmp_path / "out", stream=True)
    assert not list(tmp_path.glob("out/*"))


def garble_in_transit(hub, monkeypatch, place, data, times=1, skipped=0):
    """`data` takes the place of the bytes there, in some of the answers that hold them."""
    answer, turns = mock_hub._Handler._range, [False] * skipped + [True] * times

    def garbling(self, hub, name, whole, start, stop):
        if start <= place < stop and turns and turns.pop(0):
            whole = whole[:place] + data + whole[place + len(data) :]
        answer(self, hub, name, whole, start, stop)

    monkeypatch.setattr(mock_hub._Handler, "_range", garbling)


def place_of(hub, name):
    return hub.repos[REPO][WEIGHTS].index(load_state(tiny().folder)[name].numpy().tobytes())


@pytest.mark.parametrize("fault", ["drop", "stall", "whole", "shifted", 403, 429, 500])
def test_a_request_that_fails_is_made_again(hub, tmp_path, monkeypatch, caplog, fault):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.5 if fault == "stall" else 10)
    monkeypatch.setattr(ranges, "MOST_SKIPPED_BYTES", 0)
    hub.fault = faults(fault, fault, at=5 * CHUNK)
    assert assert_as_downloaded(hub, tmp_path) < (3.1 if fault == "whole" else 1.15)
    assert "garbled" not in caplog.text
    assert len(hub.fault.left) < 2


def test_a_broken_answer_is_gone_on_with(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "_STEP_BYTES", 1 << 10)
    hub.fault = lambda name, start: "drop" if start and start % (CHUNK // 4) == 0 else None
    assert assert_as_downloaded(hub, tmp_path) < 1.1


def test_every_trouble_at_once(hub, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.5)
    kinds = ["drop"] * 6 + ["garble"] * 6 + [429, 503] * 4 + ["stall"] + [None] * 60
    choices = random.Random(0)
    hub.fault, hub.link_uses = (lambda name, start: choices.choice(kinds)), 40
    with mock_hub.mock_cdn(hub):
        assert_as_downloaded(hub, tmp_path, threads=4)
    assert "garbled" in caplog.text


@pytest.mark.parametrize(
    ("where", "data", "skipped"),
    [
        ("model.layers.0.mlp.up_proj.weight", b"\1", 0),  # only the file's hash tells
        ("model.layers.0.mlp.up_proj.weight", b"\xff" * 4, 0),  # a NaN, met before the hash is
        ("model.norm.weight", b"\1", 0),  # on a detour, while the pass itself is sound
        ("model.norm.weight", b"\1", 1),  # and the other way round
        (20, b"\0", 0),  # in the header
    ],
)
def test_a_garbled_byte_reaches_no_file(hub, tmp_path, monkeypatch, caplog, where, data, skipped):
    place = place_of(hub, where) if isinstance(where, str) else where
    garble_in_transit(hub, monkeypatch, place, data, skipped=skipped)
    assert_as_downloaded(hub, tmp_path)
    assert caplog.text.count("arrived garbled") == 1


def test_a_chunk_that_is_fetched_again_is_held_to_the_first_copy(
    hub, tmp_path, monkeypatch, caplog
):
    """A transposed matrix that is longer than the window is read once for each stripe."""
    hub.add(REPO, tiny("gpt2").folder)
    for name in ("AHEAD", "BEHIND", "ASIDE"):
        monkeypatch.setattr(f"ggufsmith.checkpoint.remote.window.{name}", 1)
    monkeypatch.setattr("ggufsmith.arch.transforms._STRIPE_BYTES", CHUNK)
    matrix = next(v for k, v in load_state(tiny("gpt2").folder).items() if "c_fc.weight" in k)
    assert matrix.nbytes >= 2 * CHUNK
    place = hub.repos[REPO][WEIGHTS].index(matrix.numpy().tobytes()) + 400
    garble_in_transit(hub, monkeypatch, place, b"\1", skipped=1)
    assert_as_downloaded(hub, tmp_path)
    assert "arrived garbled" in caplog.text


def test_a_file_that_is_always_wrong_is_refused_even_where_it_is_not_used(
    hub, tmp_path, monkeypatch, caplog
):
    state = load_state(tiny().folder)
    state["visual.weight"] = state["lm_head.weight"].repeat(4, 1)
    hub.add(REPO, with_state(tiny(), tmp_path / "seeing", state))
    garble_in_transit(hub, monkeypatch, len(hub.repos[REPO][WEIGHTS]) - 4, b"\1", times=99)
    assert_refused(tmp_path, f"{WEIGHTS}: what arrived is not the file", TransientError)
    assert caplog.text.count("arrived garbled") == 1


def test_a_fault_of_the_model_itself_is_reported_at_once(hub, tmp_path, caplog):
    state = load_state(tiny().folder)
    state["lm_head.weight"][0, 0] = float("nan")
    hub.add(REPO, with_state(tiny(), tmp_path / "damaged", state))
    assert_refused(tmp_path, "output.weight: a value is NaN")
    assert "garbled" not in caplog.text


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (503, "broke off .HTTP 503"),
        (429, "no more requests now"),
        (404, "refuses to send it .HTTP 404"),
        ("whole", "sends only whole files; leave out --stream"),
        ("shifted", "other bytes than those asked for"),
    ],
)
def test_trouble_that_lasts(hub, tmp_path, monkeypatch, fault, cause):
    monkeypatch.setattr(ranges, "MOST_SKIPPED_BYTES", 2 * CHUNK)
    hub.fault = lambda name, start: fault if start == 9 * CHUNK else None
    assert_refused(tmp_path, cause)


def test_a_gated_repo(hub, tmp_path):
    convert(REPO, tmp_path, stream=True, dry_run=True)
    hub.trouble = "gated"
    assert_refused(tmp_path, "this repo is gated")


def test_no_thread_asks_until_the_limit_has_passed(hub, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(retries, "_WORTH_A_WARNING", 0.9)
    times, limit = {}, faults(429, at=CHUNK)
    hub.limit = {"RateLimit": '"resolvers";r=0;t=1'}

    def fault(name, start):
        times.setdefault(start, []).append(time.monotonic())
        return limit(name, start)

    hub.fault = fault
    assert_as_downloaded(hub, tmp_path)
    refused, again = times[CHUNK]
    assert again - refused >= 1
    assert caplog.text.count("going on in 1 seconds") == 1


def test_a_limit_on_the_listing(hub, tmp_path, monkeypatch):
    hub.trouble, hub.limit = "busy", {"Retry-After": "86400"}
    assert_refused(tmp_path, "wait 86,400 seconds")
    hub.limit = {"Retry-After": "7"}
    waits = []
    monkeypatch.setattr(
        retries.Retrier,
        "_hold_back",
        lambda self, seconds, limit: waits.append(seconds) or setattr(hub, "trouble", None),
    )
    assert_as_downloaded(hub, tmp_path)
    assert waits == [7]


def test_how_long_a_server_asks_to_wait():
    assert 50 < seconds_asked({"Retry-After": formatdate(time.time() + 60, usegmt=True)}) <= 60
    assert seconds_asked({"Retry-After": "soon", "RateLimit": '"api";r=12;t=55'}) == 0


def test_the_token_stays_with_the_hub_and_links_are_renewed(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    hub.token, hub.link_uses = "hf_secret", 20
    from_the_hub = contents(tmp_path / "direct", stream=True)
    with mock_hub.mock_cdn(hub) as cdn:
        hub.requests.clear()
        assert contents(tmp_path / "linked", stream=True) == from_the_hub
        assert 1 < sum(path.endswith(WEIGHTS) for path in hub.requests) < len(cdn.tokens) / 4
        # Some mirrors redirect only a GET.
        monkeypatch.setattr(ranges.RemoteFile, "_current_link", lambda self: self._url)
        assert contents(tmp_path / "redirected", stream=True) == from_the_hub
    assert set(cdn.tokens) == {None}


@pytest.mark.parametrize("linked", [False, True])
def test_a_listing_with_no_hashes(hub, tmp_path, monkeypatch, caplog, linked):
    bare = [{"rfilename": name, "path": name, "type": "file"} for name in hub.repos[REPO]]
    listing = mock_hub._Handler._listing
    monkeypatch.setattr(
        mock_hub._Handler,
        "_listing",
        lambda self, repo, tree: (
            listing(self, repo, tree) if tree else listing(self, repo, tree) | {"siblings": bare}
        ),
    )
    hub.fault = faults("garble", at=CHUNK) if linked else hub.fault
    with mock_hub.mock_cdn(hub) as cdn:
        hub.cdn = cdn if linked else None
        assert_as_downloaded(hub, tmp_path)
    assert ("has no hash of model.safetensors" in caplog.text) != linked


def test_ranges_go_through_the_proxy_of_the_environment(hub, tmp_path, monkeypatch):
    logins, answer = [], mock_hub._CdnHandler.do_GET

    def as_proxy(self):
        logins.append(self.headers["Proxy-Authorization"])
        self.path = urlsplit(self.path).path
        answer(self)

    monkeypatch.setattr(mock_hub._CdnHandler, "do_GET", as_proxy)
    monkeypatch.setattr("urllib.request.proxy_bypass", lambda host: False)
    convert(REPO, tmp_path, stream=True, dry_run=True)  # the Hub's client has its settings now
    with mock_hub.mock_cdn(hub) as cdn:
        monkeypatch.setenv("http_proxy", f"http://a:b%40@127.0.0.1:{cdn.server_port}")
        contents(tmp_path, stream=True)
        assert set(logins) == {"Basic YTpiQA=="}
        monkeypatch.setenv("http_proxy", f"socks5://127.0.0.1:{cdn.server_port}")
        assert_refused(tmp_path, "through a socks5 proxy")


def test_a_branch_that_moves_meanwhile(hub, tmp_path):
    commit, before = hub.commit(REPO), contents(tmp_path / "before", stream=True)

    def push(name, start):
        if start == 2 * CHUNK:
            hub.push(REPO, {WEIGHTS: hub.repos[REPO][WEIGHTS][: -9 * CHUNK] + bytes(9 * CHUNK)})

    hub.fault = push
    assert contents(tmp_path / "during", stream=True) == before
    metadata = read_gguf(tmp_path / "during" / min(before)).metadata
    assert metadata["ggufsmith.source.revision"] == commit != hub.commit(REPO)


@pytest.mark.parametrize("at", [0, 9 * CHUNK])
def test_ctrl_c_does_not_wait_for_a_stalled_request(hub, tmp_path, monkeypatch, at):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 3600)
    released = threading.Event()

    def stall(name, start):
        if start == at:
            time.sleep(0.05)  # until the main thread waits
            signal.raise_signal(signal.SIGINT)  # in this thread, so that it wakes no other
            released.wait(120)
            released.set()

    hub.fault = stall
    assert_refused(tmp_path, None, KeyboardInterrupt)
    assert not released.is_set()
    released.set()
