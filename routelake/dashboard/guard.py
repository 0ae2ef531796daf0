"""Who may talk to the dashboard: known host names, our own pages, and the holder of the token."""

import ipaddress
import secrets
from collections.abc import Collection
from urllib.parse import quote, unquote, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADERS = {
    # plotly sets styles inline, and draws a heatmap into a data URL.
    "content-security-policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
}


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _host_of(netloc: str) -> str:
    try:
        return (urlsplit(f"//{netloc}").hostname or "") if "@" not in netloc and "/" not in netloc else ""
    except ValueError:
        return ""


class Guard:
    """Checking the Host header keeps out another site's page that has pointed its own name at this machine."""

    def __init__(self, app: ASGIApp, token: str | None, hosts: Collection[str]) -> None:
        self._app = app
        self._token = token
        self._hosts = {_host_of(host) for host in hosts} - {""}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers.setdefault("cache-control", "no-cache")
            await send(message)

        instead = self._check(Request(scope)) if scope["type"] == "http" else None
        await (instead or self._app)(scope, receive, send_with_headers)

    def _check(self, request: Request) -> Response | None:
        netloc = request.headers.get("host", "")
        host = _host_of(netloc)
        if not (is_loopback(host) or host in self._hosts or (self._token and _address(host))):
            return PlainTextResponse("This host name is not allowed. Name it with --allow-host.", 400)
        if self._is_foreign(request, netloc) and (request.method != "GET" or request.url.path != "/"):
            return PlainTextResponse("Requests from other sites are refused.", 403)
        return self._check_token(request) if self._token else None

    def _is_foreign(self, request: Request, netloc: str) -> bool:
        if site := request.headers.get("sec-fetch-site"):
            return site not in ("same-origin", "none")
        return request.headers.get("origin", f"//{netloc}").partition("//")[2] != netloc

    def _check_token(self, request: Request) -> Response | None:
        cookie = f"routelake-{request.url.port}"  # a browser shares cookies among a host's ports
        given = request.query_params.get("token")
        if given is not None and self._is_token(given):
            if request.url.path != "/":
                return None
            # A link's token moves into a cookie, and so out of the address bar.
            response = RedirectResponse(f"./?{request.url.remove_query_params('token').query}".rstrip("?"), 303)
            response.set_cookie(cookie, quote(given, safe=""), httponly=True, samesite="lax")
            return response
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if self._is_token(bearer if scheme.lower() == "bearer" else unquote(request.cookies.get(cookie, ""))):
            return None
        message = "This dashboard needs its token: open the link that routelake dashboard printed."
        return PlainTextResponse(message, 401, {"www-authenticate": "Bearer"})

    def _is_token(self, given: str) -> bool:
        return self._token is not None and secrets.compare_digest(given.encode(), self._token.encode())
