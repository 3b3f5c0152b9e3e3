"""A stand-in for Hugging Face on 127.0.0.1, with an empty cache, for the real client to talk to."""

import hashlib
import itertools
import json
import re
import threading
import time
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants

from ggufsmith.checkpoint.remote import retries

_COUNTING = threading.Lock()
_GARBLED_AT = itertools.count(0, 7919)  # no two garbled answers are alike


class MockHub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos = {}  # id -> {file name: bytes}
        self.requests = []  # paths
        self.downloads = []  # file names
        # "gated", "down", "hung", "busy", a status that files get, or a file that breaks off
        self.trouble = None
        self.token = None  # that a download needs
        self.garbled = []  # file names; each spoils one download, at the right length
        self.xet = False  # whether the listing says that weights are stored in Xet
        self.served = Counter()  # bytes, by file name
        # Called with each request for a range: the file's name, and the first byte. It may return
        # "drop", "stall", "garble", "whole", "shifted", or a status.
        self.fault = lambda name, start: None
        self.limit = {"Retry-After": "0"}  # the headers of a 429
        self.cdn = None  # or another server, to which weights are redirected
        self.link_uses = None  # after which a link to it expires
        self._links = []  # the uses of each
        self._older = {}  # (id, commit) -> files

    def add(self, repo, folder):
        self.repos[repo] = {path.name: path.read_bytes() for path in folder.iterdir()}

    def commit(self, repo):
        return hashlib.sha1(b"".join(self.repos[repo].values())).hexdigest()

    def push(self, repo, files):
        """Move the branch. The commit that it leaves can still be named."""
        self._older[repo, self.commit(repo)] = self.repos[repo]
        self.repos[repo] = self.repos[repo] | files

    def handle_error(self, request, client_address):
        """A client that has given up is no fault."""


@contextmanager
def mock_cdn(hub):
    """Another host, by its port. It notes the Authorization header of each request in `tokens`."""
    with MockHub() as cdn:
        cdn.RequestHandlerClass, cdn.hub, cdn.tokens = _CdnHandler, hub, []
        hub.cdn = cdn
        threading.Thread(target=cdn.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield cdn
        finally:
            cdn.shutdown()


@contextmanager
def mock_hub(cache):
    with MockHub() as hub, pytest.MonkeyPatch.context() as patch:
        address = f"http://127.0.0.1:{hub.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            patch.setattr(constants, name, value)
        patch.setattr(time, "sleep", lambda seconds: None)  # between the client's retries
        patch.setattr(retries, "FIRST_PAUSE", 1e-5)  # and between ours
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append(path)
        api = re.fullmatch(r"/api/models/(.+?)(?:/(revision|tree)/([^/]+))?", path)
        repo, name, revision = api.groups() if api else (None, None, None)
        if file := not api and re.fullmatch(r"/(.+)/resolve/([^/]+)/(.+)", path):
            repo, revision, name = map(unquote, file.groups())
        is_older = not api and (repo, revision) in hub._older
        if hub.trouble == "hung":
            self.rfile.read(1)  # until the client hangs up
        elif hub.trouble == "down":
            self._answer(503)
        elif hub.trouble == "busy":
            self._answer(429, hub.limit)
        elif repo not in hub.repos:
            self._answer(404, {"X-Error-Code": "RepoNotFound"})
        elif revision not in (None, "main", hub.commit(repo)) and not is_older:
            self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif api:
            self._answer(200, {}, json.dumps(self._listing(repo, name == "tree")).encode())
        elif hub.trouble == "gated" or self._lacks_token():
            self._answer(403, {"X-Error-Code": "GatedRepo"})
        elif isinstance(hub.trouble, int):
            self._answer(hub.trouble, {"X-Error-Message": "in its own words"})
        else:
            data = (hub._older[repo, revision] if is_older else hub.repos[repo])[name]
            headers = {"X-Repo-Commit": revision if is_older else hub.commit(repo)}
            if hub.cdn and (stored := _hashes(name, data).get("lfs")):
                with _COUNTING:
                    link = f"http://127.0.0.1:{hub.cdn.server_port}/{len(hub._links)}"
                    hub._links.append([name, data, 0])
                headers |= {"X-Linked-Etag": stored["sha256"], "X-Linked-Size": str(len(data))}
                self._answer(302, headers | {"Location": link})
            else:
                self._file(hub, name, data, headers | {"ETag": hashlib.sha1(data).hexdigest()})

    do_HEAD = do_GET

    def _file(self, hub, name, data, headers):
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            self._range(hub, name, data, int(asked[1]), int(asked[2]) + 1)
            return
        if self.command == "GET":
            hub.downloads.append(name)
            hub.served[name] += len(data)
            if name in hub.garbled:
                hub.garbled.remove(name)
                data = data[:-9] + bytes(9)
        self._answer(200, headers, data, None if hub.trouble != name else 0)

    def _range(self, hub, name, data, start, stop):
        fault = hub.fault(name, start)
        if isinstance(fault, int):
            self._answer(fault, hub.limit if fault == 429 else {})
            return
        start += fault == "shifted"
        part, status = (data, 200) if fault == "whole" else (data[start:stop], 206)
        if fault == "garble":
            part = bytearray(part)
            part[next(_GARBLED_AT) % len(part)] ^= 1
        sent = len(part) // 2 if fault in ("drop", "stall") else len(part)
        with _COUNTING:
            hub.served[name] += sent
        said = {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(data)}"}
        self._answer(status, said if status == 206 else {}, part, sent)
        if fault == "stall":
            self.rfile.read(1)

    def _lacks_token(self):
        return self.server.token and self.headers["Authorization"] != f"Bearer {self.server.token}"

    def log_message(self, *arguments):
        pass

    def _listing(self, repo, as_tree):
        files = [
            {"rfilename": name, "path": name, "type": "file", "size": len(data)}
            | {"oid": hashlib.sha1(data).hexdigest()}
            | ({} if as_tree else _hashes(name, data))
            | (_in_xet(data) if as_tree and self.server.xet and "safetensors" in name else {})
            for name, data in self.server.repos[repo].items()
        ]
        return (
            files if as_tree else {"id": repo, "sha": self.server.commit(repo), "siblings": files}
        )

    def _answer(self, status, headers=(), data=b"", sent=None):
        self.send_response(status)
        for name, value in dict(headers, **{"Content-Length": str(len(data))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data[:sent])


class _CdnHandler(_Handler):
    def do_GET(self):
        hub = self.server.hub
        self.server.tokens.append(self.headers["Authorization"])
        name, data, uses = link = hub._links[int(self.path[1:])]
        link[2] += 1
        if hub.link_uses is not None and uses >= hub.link_uses:
            self._answer(403)
        else:
            self._file(hub, name, data, {"ETag": "e" * 64})  # which is no hash of the bytes

    do_HEAD = do_GET


def _hashes(name, data):
    if "safetensors" not in name and not name.endswith((".gguf", ".bin")):
        return {"blobId": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()}
    stored = {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return {"blobId": "0" * 40, "lfs": stored}


def _in_xet(data):
    digest = hashlib.sha256(data).hexdigest()
    return {"xetHash": digest, "lfs": {"oid": digest, "size": len(data), "pointerSize": 130}}
