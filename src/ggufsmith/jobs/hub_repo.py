"""The repo that a model's folder is uploaded to, through `huggingface_hub`."""

import hashlib
import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ggufsmith.errors import Error, TransientError
from ggufsmith.files import refusing_os_errors

_SECONDS_TO_LIST, _SECONDS_OF_SILENCE = 30, 300
_NEW_TOKEN = "make one that may write at https://huggingface.co/settings/tokens"
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


class ListedFile(NamedTuple):
    """A large file is listed by its SHA-256, or in newer repos only by its Xet hash."""

    size: int
    kind: Literal["sha256", "xet", "git"]
    digest: str

    def is_that_of(self, path: Path, sha256: str) -> bool:
        """`sha256` is that of the file, which need not be here any more."""
        if self.kind == "sha256":
            return self.digest == sha256
        with refusing_os_errors(path, "read"):
            if not path.is_file() or path.stat().st_size != self.size:
                return False
            if self.kind == "git":
                data = path.read_bytes()
                name = hashlib.sha256 if len(self.digest) == 64 else hashlib.sha1
                return name(b"blob %d\0" % len(data) + data).hexdigest() == self.digest
            xet = importlib.import_module("hf_xet")  # without which no such repo can be written to
            if not hasattr(xet, "hash_files"):
                cause = "this hf_xet cannot compare it with the uploaded file"
                raise Error(cause, "run pip install 'hf-xet>=1.3'", file=path)
            return bool(xet.hash_files([str(path)])[0].hash == self.digest)


@dataclass(frozen=True)
class RepoContents:
    commit: str = ""  # none if there is no such repo
    private: bool = False
    files: dict[str, ListedFile] = field(default_factory=dict)


class HubRepo:
    """It has no way to change a repo's settings."""

    def __init__(self, name: str) -> None:
        from huggingface_hub import HfApi, constants, get_token
        from huggingface_hub.utils import build_hf_headers

        if constants.HF_HUB_OFFLINE:
            raise Error("an upload needs the network", "unset HF_HUB_OFFLINE", file=name)
        if not (token := get_token()):
            raise Error("an upload needs a Hugging Face token", _LOG_IN, file=name)
        self.name, self._api = name, HfApi(token=token)
        self._address = f"{self._api.endpoint}/api/models/{name}"
        self._headers = build_hf_headers(token=token)

    def contents(self) -> RepoContents:
        from huggingface_hub.errors import RepositoryNotFoundError
        from huggingface_hub.utils import paginate

        with self._trouble(), suppress(RepositoryNotFoundError):
            info = self._api.model_info(self.name, timeout=_SECONDS_TO_LIST)
            # An old client's list_repo_tree drops the Xet hashes.
            entries = paginate(f"{self._address}/tree/{info.sha}", {}, self._headers)
            files = {entry["path"]: _listed(entry) for entry in entries if entry["type"] == "file"}
            return RepoContents(info.sha, bool(info.private), files)
        return RepoContents()

    def check_right_to_write(self, exists: bool) -> None:
        """Changes nothing. For a new repo, it can go only by what the Hub says of the token."""
        with self._trouble():
            account = _account(self._api.endpoint, self._api.token)
            if fault := _fault_of(account, self.name, exists):
                raise Error(*fault, file=self.name)
            if exists:
                self._ask_for_right()

    def create(self, private: bool) -> None:
        with self._trouble():  # None leaves it to an organisation whose repos start private
            self._api.create_repo(self.name, private=private or None, exist_ok=True)
            self._ask_for_right()

    def addition(self, path: Path, data: bytes | None = None) -> tuple[Any, str]:
        """For `send` and `commit`; and its SHA-256, as the client reads it now."""
        from huggingface_hub import CommitOperationAdd

        with refusing_os_errors(path, "read"):
            addition = CommitOperationAdd(path.name, path if data is None else data)
            return addition, addition.upload_info.sha256.hex()

    def send(self, addition: Any) -> None:
        """Into the Hub's storage, where no one sees it yet. What is there is not sent again."""
        with self._trouble():
            self._api.preupload_lfs_files(self.name, [addition], free_memory=False)

    def commit(
        self, additions: Sequence[Any], deletions: Sequence[str], message: str, parent: str
    ) -> None:
        """The Hub refuses it if anyone has committed since `parent`."""
        from huggingface_hub import CommitOperationDelete

        operations = [*additions, *(CommitOperationDelete(name, False) for name in deletions)]
        with self._trouble():
            self._api.create_commit(
                self.name, operations, commit_message=message, parent_commit=parent
            )

    def _ask_for_right(self) -> None:
        """An old client's auth_check can ask only for the right to read."""
        from huggingface_hub.utils import get_session, hf_raise_for_status

        answer = get_session().get(f"{self._address}/auth-check/write", headers=self._headers)
        hf_raise_for_status(answer)

    @contextmanager
    def _trouble(self) -> Iterator[None]:
        from huggingface_hub import get_session

        session = get_session()
        before, session.timeout = session.timeout, _SECONDS_OF_SILENCE  # its own is for ever
        try:
            yield
        except Error:
            raise
        except Exception as error:  # the client raises its transport's errors as well as its own
            raise _upload_error(error, self.name) from error
        finally:
            session.timeout = before


def _listed(entry: dict[str, Any]) -> ListedFile:
    if stored := entry.get("lfs"):
        return ListedFile(entry["size"], "sha256", stored["oid"])
    if xet_hash := entry.get("xetHash"):
        return ListedFile(entry["size"], "xet", xet_hash)
    return ListedFile(entry["size"], "git", entry["oid"])


@lru_cache(1)
def _account(endpoint: str, token: str) -> dict[str, Any]:
    """The Hub allows this question only rarely, so a batch asks it once for all its models."""
    from huggingface_hub import HfApi

    return HfApi(endpoint, token).whoami()


forget_account = _account.cache_clear


def _fault_of(account: dict[str, Any], repo: str, exists: bool) -> tuple[str, str] | None:
    """Only what is sure to be refused. The Hub itself tells more about a repo that exists."""
    owner, user = repo.partition("/")[0], account["name"]
    token = (account.get("auth") or {}).get("accessToken") or {}
    if token.get("role") == "read":
        return "your Hugging Face token may only read", f"{_NEW_TOKEN}, then {_LOG_IN}"
    if exists:
        return None
    if token.get("role") == "fineGrained" and "fineGrained" in token:
        scopes = token["fineGrained"].get("scoped") or []
        writable = (s["entity"].get("name") for s in scopes if "repo.write" in s["permissions"])
        if {owner.lower(), ""} & {(name or "").lower() for name in writable}:  # "" is unknown
            return None
        return f"your Hugging Face token may not create repos of {owner}", _NEW_TOKEN
    roles = {org["name"].lower(): org.get("roleInOrg") for org in account.get("orgs") or []}
    if owner.lower() != user.lower() and roles.get(owner.lower(), "read") == "read":
        way_out = f"upload to {user}/..., or ask {owner} for the right to write"
        return f"you are logged in as {user}, who may not create repos of {owner}", way_out
    return None


def _upload_error(error: BaseException, repo: str) -> Error:
    if isinstance(error, RuntimeError) and error.__cause__:  # the client's wrapping of an LFS fault
        error = error.__cause__
    status = getattr(getattr(error, "response", None), "status_code", 0)
    said = " ".join(str(getattr(error, "server_message", None) or error).split())[:300]
    if status == 401:
        return Error("Hugging Face does not accept your token", _LOG_IN, file=repo)
    if status in (409, 412):
        return TransientError("it was changed during the upload", "run this again", file=repo)
    is_refusal = 400 <= status < 500 and status not in (408, 429)
    if is_refusal or type(error) is ValueError:  # as for a card that the Hub finds fault with
        way_out = "check the permissions and limits of your account and token"
        way_out = way_out if status in (402, 403, 404) else "correct that, and run this again"
        return Error(f"Hugging Face refuses the upload ({said})", way_out, file=repo)
    said = f"HTTP {status}" if status else f"{type(error).__name__}: {said:.80}"
    cause = f"Hugging Face could not be reached, or broke off ({said})"
    return TransientError(cause, "run this again, which goes on where it stopped", file=repo)
