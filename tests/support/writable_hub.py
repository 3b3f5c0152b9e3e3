"""The stand-in Hub, with accounts and uploads, for the real client to write to.

This process and those that it starts know no other Hub and no other token, and Xet is off, since
its storage has addresses of its own.
"""

import base64
import hashlib
import json
import re
import tempfile
from contextlib import contextmanager

import pytest
from huggingface_hub import constants

from support.mock_hub import mock_hub

TOKEN = "hf_for_the_stand_in"


@contextmanager
def writable_hub(home):
    """Logged in as `me`, with a token that may write."""
    with mock_hub(home / "hub") as hub, pytest.MonkeyPatch.context() as patch:
        hub.address = f"http://127.0.0.1:{hub.server_port}"
        assert hub.address == constants.ENDPOINT
        hub.RequestHandlerClass = type("Handler", (_Writes, hub.RequestHandlerClass), {})
        hub.account = {"name": "me", "orgs": [], "auth": {"accessToken": {"role": "write"}}}
        hub.private, hub.read_only = set(), set()  # repos
        hub.stored = {}  # large files by SHA-256, committed or not
        hub.writes = []  # each ("create", repo), ("store", sha256) or ("commit", repo)
        hub.ignored = set()  # names that a .gitignore keeps out
        hub.lists_sha256 = True  # or only Xet hashes
        # Each is called with the kind of a request; a status that it returns is the answer.
        hub.before = hub.after = lambda kind: None
        variables = {"HF_ENDPOINT": hub.address, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1"}
        variables |= {"HF_HOME": home, "HF_HUB_CACHE": home / "hub", "HF_HUB_OFFLINE": "0"}
        variables |= {"GGUFSMITH_CACHE": home / "cache", "NO_PROXY": "*", "no_proxy": "*"}
        for name, value in variables.items():
            patch.setenv(name, str(value))
        for name in ("HUGGINGFACE_CO_STAGING", "HUGGING_FACE_HUB_TOKEN"):
            patch.delenv(name, raising=False)
        patch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        patch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
        yield hub


class _Writes:
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        found = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(tree|auth-check)/[^/]+)?", path)
        is_ours = found and ".gitattributes" in hub.repos.get(found[1], ())
        if path != "/api/whoami-v2" and not (is_ours and "blobs=" not in self.path):
            return super().do_GET()
        hub.requests.append(path)
        if not found:
            return self._serve("whoami", lambda: (200, hub.account))
        repo, kind = found.groups()
        if kind == "auth-check":
            return self._serve(kind, lambda: (403 if repo in hub.read_only else 200, {}))
        if kind == "tree":
            return self._serve(kind, lambda: (200, [*map(self._entry, hub.repos[repo].items())]))
        info = {"id": repo, "sha": hub.commit(repo), "private": repo in hub.private}
        return self._serve("info", lambda: (200, info))

    def do_POST(self):
        path, body = self.path.partition("?")[0], self._body()
        if path == "/api/validate-yaml":
            self._serve("validate", lambda: (200, {}))
        elif path == "/api/repos/create":
            self._serve("create", lambda: self._create(json.loads(body)))
        elif path.endswith(".git/info/lfs/objects/batch"):
            self._serve("batch", lambda: (200, {"objects": self._wanted(json.loads(body))}))
        elif found := re.fullmatch(r"/api/models/(.+)/(preupload|commit)/main", path):
            repo, kind = found.groups()
            act = self._commit if kind == "commit" else self._modes
            self._serve(
                kind, lambda: (403, {}) if repo in self.server.read_only else act(repo, body)
            )
        else:
            self._send(404, {})

    def do_PUT(self):
        data, sha256 = self._body(), self.path.removeprefix("/storage/")

        def store():
            if hashlib.sha256(data).hexdigest() != sha256:
                return 400, {}
            self.server.stored[sha256] = data
            self.server.writes.append(("store", sha256))
            return 200, {}

        self._serve("store", store)

    def _serve(self, kind, act):
        if kind != "store" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._send(401, {})
        if status := self.server.before(kind):
            return self._send(status, {})
        status, content = act()
        return self._send(self.server.after(kind) or status, content)

    def _send(self, status, content):
        data = json.dumps(content if status < 400 else {"error": "in its own words"}).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(data)

    def _body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def _entry(self, item):
        name, data = item
        blob = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
        entry = {"type": "file", "path": name, "size": len(data), "oid": blob}
        if not name.endswith(".gguf"):
            return entry
        entry["oid"] = blob[::-1]  # that of its pointer
        if not self.server.lists_sha256:
            return entry | {"xetHash": _xet_hash(data)}
        sha256 = hashlib.sha256(data).hexdigest()
        return entry | {"lfs": {"oid": sha256, "size": len(data), "pointerSize": 130}}

    def _create(self, asked):
        hub, repo = self.server, f"{asked['organization']}/{asked['name']}"
        if repo in hub.read_only:
            return 403, {}
        if repo in hub.repos:
            return 409, {}
        hub.repos[repo] = {".gitattributes": b"*.gguf filter=lfs\n"}
        if asked.get("private") or asked.get("visibility") == "private":
            hub.private.add(repo)
        hub.writes.append(("create", repo))
        return 200, {"url": f"{hub.address}/{repo}"}

    def _modes(self, repo, body):
        files = [
            {"path": name, "uploadMode": "lfs" if name.endswith(".gguf") else "regular"}
            | {"shouldIgnore": name in self.server.ignored}
            for name in (file["path"] for file in json.loads(body)["files"])
        ]
        return 200, {"files": files}

    def _wanted(self, asked):
        hub = self.server
        return [
            each
            if each["oid"] in hub.stored
            else each | {"actions": {"upload": {"href": f"{hub.address}/storage/{each['oid']}"}}}
            for each in asked["objects"]
        ]

    def _commit(self, repo, body):
        hub = self.server
        header, *lines = map(json.loads, body.splitlines())
        if header["value"].get("parentCommit") not in (None, hub.commit(repo)):
            return 412, {}
        files = dict(hub.repos[repo])
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind == "lfsFile":
                files[value["path"]] = hub.stored[value["oid"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"])
        hub.repos[repo] = files
        hub.writes.append(("commit", repo))
        commit = hub.commit(repo)
        return 200, {"commitOid": commit, "commitUrl": f"{hub.address}/{repo}/commit/{commit}"}


def _xet_hash(data):
    from hf_xet import hash_files

    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        return hash_files([file.name])[0].hash
