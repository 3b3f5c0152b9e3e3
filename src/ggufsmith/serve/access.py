"""Whom the server lets in: those who have the key, and no web page that was not named."""

import os
import secrets
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from ggufsmith.errors import Error
from ggufsmith.serve.refusals import Refusal

_USUAL_PORTS = {"http": 80, "https": 443}


def authorize(headers: Headers, api_key: str | None) -> None:
    if api_key is None:
        return
    scheme, _, key = headers.get("authorization", "").partition(" ")
    matches = secrets.compare_digest(key.encode("latin-1").strip(), os.fsencode(api_key))
    if scheme.lower() != "bearer" or not matches:
        message = "the API key is missing or wrong; send `Authorization: Bearer KEY`"
        raise Refusal(401, message, "invalid_api_key")


def as_browsers_send(origin: str) -> str:
    """`--allow-origin` as people type it: in any case, with a slash, or with the usual port."""
    if (origin := origin.strip()) in ("*", "null", "file://"):
        return origin
    with suppress(ValueError):
        parts = urlsplit(origin)
        is_bare = not (parts.path.strip("/") or parts.query or parts.fragment or parts.username)
        if parts.scheme and parts.hostname and is_bare and not set(parts.netloc) & set("*, "):
            host = parts.hostname
            host = host if host.isascii() else host.encode("idna").decode()
            port = "" if parts.port in (None, _USUAL_PORTS.get(parts.scheme)) else f":{parts.port}"
            return f"{parts.scheme}://{url_host(host)}{port}"
    way_out = "give one scheme, host and port, such as http://localhost:3000, or * for every page"
    raise Error(f"--allow-origin {origin:.200}: this is no origin", way_out)


class OriginGuard:
    """A browser names the page that makes a request in `Origin`, which no script can change.

    `Host` proves nothing either way: a page can point its own name at loopback, and a proxy
    passes on any name. So the server's own origin is known by its address alone.
    """

    def __init__(self, app: ASGIApp, allowed: Collection[str]) -> None:
        self._allowed = frozenset(allowed)
        self._app = CORSMiddleware(
            app,
            allow_origins=list(allowed),
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,  # which Chrome asks for a public page
            expose_headers=["Retry-After"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp = self._app
        for origin in Headers(scope=scope).getlist("origin"):
            is_named = origin in self._allowed or "*" in self._allowed
            if not is_named and origin not in _own_origins(*scope["server"]):
                message = (
                    f"a web page at {origin:.200} may not use this server; "
                    "to let it, start the server with --allow-origin and that origin"
                )
                app = Refusal(403, message, "origin_not_allowed").response()
        await app(scope, receive, send)


def url_host(host: str) -> str:
    """An IPv6 address goes in brackets."""
    return f"[{host}]" if ":" in host else host


def _own_origins(host: str, port: int) -> list[str]:
    names = [host, "localhost"] if host in ("127.0.0.1", "::1") else [host]
    return [f"http://{url_host(name)}:{port}".removesuffix(":80") for name in names]
