"""Access control: the bearer token, and the checks that keep other web pages out."""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..errors import InputError
from .settings import TOKEN_VARIABLE

MIN_TOKEN_LENGTH = 16
# These paths need no token. They hold no scan, record or setting.
_PAGES = frozenset({"/", "/docs"})
_PUBLIC_PATHS = _PAGES | {"/healthz", "/openapi.json"}
_PUBLIC_PREFIX = "/static/"

_POLICY = "default-src 'self'; img-src 'self' blob: data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_SWAGGER_POLICY = f"{_POLICY}; script-src 'self' 'unsafe-inline'; style-src 'self' 'unsafe-inline'"
_RESPONSE_HEADERS = [
    (b"cache-control", b"no-store"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
]


def is_loopback(host: str) -> bool:
    """Whether `host` is `localhost` or a loopback address. Other names are not resolved: DNS could rebind them."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_token(token: str | None, host: str) -> None:
    """Raise an `InputError` unless `token` is enough to listen on `host`. The message never includes the token."""
    if token is None:
        if not is_loopback(host):
            raise InputError(
                f"`host` {host!r} is not a loopback address, so the service needs a token: "
                f"set the environment variable {TOKEN_VARIABLE}, or `token`"
            )
    elif len(token) < MIN_TOKEN_LENGTH or not re.fullmatch("[!-~]+", token):
        raise InputError(f"the token must be at least {MIN_TOKEN_LENGTH} printable ASCII characters, with no spaces")


class AccessControlMiddleware:
    """Refuses cross-origin and unauthenticated requests, and adds the security headers to every response.

    The token is accepted only in the `Authorization` header. Unlike a cookie, a browser never adds it to another
    page's request, and unlike a query parameter it does not end up in logs.
    """

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        policy = _SWAGGER_POLICY if scope["path"] == "/docs" else _POLICY

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                policy_header = (b"content-security-policy", policy.encode())
                message["headers"] = [*message["headers"], *_RESPONSE_HEADERS, policy_header]
            await send(message)

        handler = self._get_refusal(scope["path"], Headers(scope=scope)) or self._app
        await handler(scope, receive, send_with_headers)

    def _get_refusal(self, path: str, headers: Headers) -> JSONResponse | None:
        host = headers.get("host", "localhost")  # only HTTP/1.0 clients may omit it, and browsers never do
        if self._token is None and not is_loopback(re.sub(r":\d+$", "", host).strip("[]")):
            return JSONResponse({"error": "without a token, the Host header must be localhost or loopback"}, 403)
        if _is_cross_origin(path, host, headers):
            return JSONResponse({"error": "requests from other web pages are not allowed"}, 403)
        if self._token is None or path in _PUBLIC_PATHS or path.startswith(_PUBLIC_PREFIX):
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(token.encode(), self._token.encode()):
            return None
        error = "the token is missing or wrong; send it as Authorization: Bearer TOKEN"
        return JSONResponse({"error": error}, 401, {"WWW-Authenticate": "Bearer"})


def _is_cross_origin(path: str, host: str, headers: Headers) -> bool:
    origin = headers.get("origin")
    if origin is not None and origin.partition("://")[2].lower() != host.lower():
        return True
    is_link_to_page = path in _PAGES and headers.get("sec-fetch-dest") == "document"
    return headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and not is_link_to_page
