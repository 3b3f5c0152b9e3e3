"""A stand-in for Hugging Face on 127.0.0.1, with an empty cache, for the real client to talk to."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos = {}  # id -> {file name: bytes}
        self.requests = []  # paths
        self.downloads = []  # file names
        # "gated", "down", "hung", a status that files get, or the name of a file that breaks off
        self.trouble = None
        self.token = None  # that a download needs
        self.garbled = []  # file names; each spoils one download, at the right length
        self.xet = False  # whether the listing says that weights are stored in Xet

    def add(self, repo, folder):
        self.repos[repo] = {path.name: path.read_bytes() for path in folder.iterdir()}

    def commit(self, repo):
        return hashlib.sha1(b"".join(self.repos[repo].values())).hexdigest()

    def handle_error(self, request, client_address):
        """A client that has given up is no fault."""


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
        if hub.trouble == "hung":
            self.rfile.read(1)  # until the client hangs up
        elif hub.trouble == "down":
            self._answer(503)
        elif repo not in hub.repos:
            self._answer(404, {"X-Error-Code": "RepoNotFound"})
        elif revision not in (None, "main", hub.commit(repo)):
            self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif api:
            self._answer(200, {}, json.dumps(self._listing(repo, name == "tree")).encode())
        elif hub.trouble == "gated" or self._lacks_token():
            self._answer(403, {"X-Error-Code": "GatedRepo"})
        elif isinstance(hub.trouble, int):
            self._answer(hub.trouble, {"X-Error-Message": "in its own words"})
        else:
            data = hub.repos[repo][name]
            hub.downloads += [name] * (self.command == "GET")
            headers = {"X-Repo-Commit": hub.commit(repo), "ETag": hashlib.sha1(data).hexdigest()}
            if self.command == "GET" and name in hub.garbled:
                hub.garbled.remove(name)
                data = data[:-9] + bytes(9)
            self._answer(200, headers, data, whole=hub.trouble != name)

    do_HEAD = do_GET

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

    def _answer(self, status, headers=(), data=b"", whole=True):
        self.send_response(status)
        for name, value in dict(headers, **{"Content-Length": str(len(data))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data if whole else b"")


def _hashes(name, data):
    if "safetensors" not in name and not name.endswith(".gguf"):
        return {"blobId": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()}
    stored = {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return {"blobId": "0" * 40, "lfs": stored}


def _in_xet(data):
    digest = hashlib.sha256(data).hexdigest()
    return {"xetHash": digest, "lfs": {"oid": digest, "size": len(data), "pointerSize": 130}}
