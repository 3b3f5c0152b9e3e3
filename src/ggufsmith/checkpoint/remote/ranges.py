"""Fetches byte ranges of one file of one commit.

The Hub's client says where the file is. urllib3 fetches it, for less than half the processor time
that the client takes, which is time that the encoders need.
"""

import os
import re
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

import numpy as np

from ggufsmith.checkpoint.digests import RepoFile
from ggufsmith.checkpoint.hub import CHECK_THE_LINE, Origin, hub_trouble
from ggufsmith.checkpoint.remote.retries import (
    RateLimitedError,
    Retrier,
    StoppedError,
    seconds_asked,
)
from ggufsmith.container import Bytes, ByteSource
from ggufsmith.errors import Error, TransientError

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse, PoolManager

CONNECTIONS = 10
_STEP_BYTES = 1 << 18  # the most that a broken connection loses
# A server that ignores Range sends the file from its start, which will do for a header.
MOST_SKIPPED_BYTES = 1 << 25
_MOST_REFUSALS = 4  # of one range, each with a new link


class _RefusedError(TransientError):
    """An answer that another try seldom changes."""


class Connections:
    """Kept open between requests, through the proxy that the environment names."""

    def __init__(self) -> None:
        self.retrier = Retrier()
        self._pools: dict[str | None, PoolManager] = {}
        self._lock = threading.Lock()

    def get(self, url: str, headers: dict[str, str]) -> "BaseHTTPResponse":
        """urllib3 drops the token from a redirect to another scheme, host or port."""
        from huggingface_hub import constants
        from urllib3 import Retry

        return self._pool(url).request(
            "GET",
            url,
            headers=headers,
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            retries=Retry(None, 0, 0, redirect=5, other=0, respect_retry_after_header=False),
            preload_content=False,
            decode_content=False,
        )

    def close(self) -> None:
        self.retrier.stopped.set()
        with self._lock:
            for pool in self._pools.values():
                pool.clear()

    def _pool(self, url: str) -> "PoolManager":
        from urllib.request import getproxies, proxy_bypass

        parts, proxies = urlsplit(url), getproxies()
        proxy = proxies.get(parts.scheme) or proxies.get("all")
        proxy = None if not proxy or proxy_bypass(parts.netloc) else proxy
        with self._lock:
            if proxy not in self._pools:
                self._pools[proxy] = _new_pool(proxy)
            return self._pools[proxy]


def _new_pool(proxy: str | None) -> "PoolManager":
    import certifi
    import urllib3

    context = ssl.create_default_context()
    if not {"SSL_CERT_FILE", "SSL_CERT_DIR"} & os.environ.keys():
        context.load_verify_locations(certifi.where())  # on macOS, Python may have no others
    if not proxy:
        return urllib3.PoolManager(maxsize=2 * CONNECTIONS, ssl_context=context)
    address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    if address.scheme not in ("http", "https"):
        cause = f"ranges cannot be read through a {address.scheme} proxy"
        raise Error(cause, "use an HTTP proxy, or download the files")
    login = urllib3.make_headers(proxy_basic_auth=address.auth and unquote(address.auth))
    return urllib3.ProxyManager(
        address.url, proxy_headers=login, maxsize=2 * CONNECTIONS, ssl_context=context
    )


class RemoteFile:
    """Safe from any thread. The link to the Hub's CDN is used until it expires, since the rate
    limit counts only requests to the Hub itself."""

    def __init__(
        self, connections: Connections, origin: Origin, name: str, listed: RepoFile
    ) -> None:
        from huggingface_hub import hf_hub_url

        self.path = Path(origin.repo, name)  # for messages
        self.size, self.digest = listed
        self._connections, self._origin = connections, origin
        self._url = hf_hub_url(origin.repo, name, revision=origin.commit)
        self._link: str | None = None
        self._lock = threading.Lock()
        connections.retrier(self._current_link)

    def fetch(self, start: int, count: int) -> Bytes:
        return self.fill(start, np.empty(count, np.uint8))

    def fill(self, start: int, data: Bytes) -> Bytes:
        """A request that breaks off is followed by one for the rest."""
        from urllib3.exceptions import HTTPError

        done = refusals = 0

        def request() -> None:
            nonlocal done, refusals
            response = None
            try:
                response = self._answer(start + done, start + len(data))
                while done < len(data):
                    part = self._next_part(response, len(data) - done)
                    data.data[done : done + len(part)] = part
                    done += len(part)
            except (HTTPError, OSError) as error:
                reason = getattr(error, "reason", None) or error
                raise self._broke_off(f"{type(reason).__name__}: {reason!s:.80}") from error
            except _RefusedError as error:
                if (refusals := refusals + 1) < _MOST_REFUSALS:
                    raise
                raise Error(error.cause, error.way_out, file=error.file) from None
            finally:
                if response is not None:
                    _release(response)

        if len(data):
            self._connections.retrier(request, lambda: done)
        return data

    def _current_link(self) -> str:
        from huggingface_hub import constants, get_hf_file_metadata

        with self._lock:
            if self._link:
                return self._link
            with hub_trouble(*self._origin):  # without that Accept, a Xet file gets no link
                found = get_hf_file_metadata(
                    self._url, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT, headers={"Accept": "*/*"}
                )
            # A mirror's listing, or a gated repo's, may lack what these headers have.
            self.size = self.size or found.size or 0
            if not self.digest and re.fullmatch(r"[0-9a-f]{64}", found.etag or ""):
                self.digest = found.etag
            self._link = str(found.location)
            return self._link

    def _answer(self, start: int, stop: int) -> "BaseHTTPResponse":
        """One whose next byte is that at `start`."""
        from huggingface_hub.utils import build_hf_headers

        link = self._current_link()
        is_the_hub = urlsplit(link)[:2] == urlsplit(self._url)[:2]
        headers = build_hf_headers(token=None if is_the_hub else False)
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        response = self._connections.get(link, headers)
        try:
            skipped = self._bytes_before(response, start)
            while skipped:
                skipped -= len(self._next_part(response, skipped))
        except BaseException as error:
            _release(response)
            with self._lock:
                if isinstance(error, _RefusedError) and self._link == link:  # it may have expired
                    self._link = None
            raise
        return response

    def _bytes_before(self, response: "BaseHTTPResponse", start: int) -> int:
        status, headers = response.status, response.headers
        if status == 429:
            raise RateLimitedError(seconds_asked(headers), self.path)
        if status == 408 or status >= 500:
            raise self._broke_off(f"HTTP {status}")
        if status not in (200, 206):
            cause = f"the server refuses to send it (HTTP {status})"
            raise _RefusedError(cause, CHECK_THE_LINE, file=self.path)
        if status == 206:
            said = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", headers.get("Content-Range", ""))
            fits = bool(said and said[1] == str(start) and said[2] in ("*", str(self.size)))
        else:
            fits = headers.get("Content-Length", str(self.size)) == str(self.size)
        if not fits or headers.get("Content-Encoding", "identity") != "identity":
            cause = "the server sends other bytes than those asked for"
            raise _RefusedError(cause, CHECK_THE_LINE, file=self.path)
        if status == 200 and start > MOST_SKIPPED_BYTES:
            way_out = "leave out --stream, or use a mirror or proxy that passes on Range"
            raise _RefusedError("the server sends only whole files", way_out, file=self.path)
        return start if status == 200 else 0

    def _next_part(self, response: "BaseHTTPResponse", most: int) -> bytes:
        if self._connections.retrier.stopped.is_set():
            raise StoppedError
        if not (part := response.read(min(most, _STEP_BYTES))):
            raise self._broke_off("its answer ended early")
        return part

    def _broke_off(self, said: str) -> TransientError:
        cause = f"Hugging Face could not be reached, or broke off ({said})"
        return TransientError(cause, CHECK_THE_LINE, file=self.path)


class RemoteSource(ByteSource):
    """`fetch` gets an offset and a count that lie within the file."""

    is_remote = True

    def __init__(self, file: RemoteFile, fetch: Callable[[int, int], Bytes]) -> None:
        self._fetch = fetch
        super().__init__(file.path, file.size)

    def read(self, offset: int, count: int) -> Bytes:
        self.check_range(offset, count)
        return self._fetch(offset, count)


def _release(response: "BaseHTTPResponse") -> None:
    """A connection serves again only if its answer was read to the end, which has released it."""
    with suppress(OSError):
        response.close()
    response.release_conn()
