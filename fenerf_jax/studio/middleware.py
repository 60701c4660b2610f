"""Access control that blocks requests from other sites and unauthorized users."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_REQUEST_BYTES = 64 * 2**20

_RESPONSE_HEADERS = {
    "content-security-policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def is_loopback(host: str) -> bool:
    """Returns whether `host` is localhost or a loopback address."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class AccessControlMiddleware:
    """Validates each request's headers and adds security headers to each response.

    Without a token, the Host header must be a loopback name. Its port is not checked, so that SSH
    tunnels work. With a token, the static page is public and every /api route requires the token.
    """

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self.app, self.token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        app = self.app
        if rejection := self._check_request(scope["path"], Headers(scope=scope)):
            status_code, error = rejection
            app = JSONResponse({"error": error}, status_code)
        await app(scope, receive, send_with_headers)

    def _check_request(self, path: str, headers: Headers) -> tuple[int, str] | None:
        """Returns (HTTP status, message) if the request must be rejected, and otherwise None."""
        host = headers.get("host", "")
        if self.token is None and not is_loopback(_parse_hostname(host)):
            return 403, "The Host header is not allowed; expected localhost or 127.0.0.1."
        if headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            return 403, "The Origin header is not allowed; expected the studio's own origin."
        if self.token and path.startswith("/api"):
            authorization = headers.get("authorization", "").encode()
            if not secrets.compare_digest(authorization, f"Bearer {self.token}".encode()):
                return 401, "The token is wrong; open the full URL that `fenerf studio` printed."
        if "transfer-encoding" in headers:
            return 411, "Transfer-Encoding is not supported; expected Content-Length."
        if int(headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
            return 413, f"The request is too large; expected at most {MAX_REQUEST_BYTES >> 20} MiB."
        return None


def _parse_hostname(host: str) -> str:
    """Returns a Host header without its port, or "" if it is malformed."""
    try:
        return "" if "@" in host else urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
