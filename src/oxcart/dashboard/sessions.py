"""The token, and the cookie that a browser gets in exchange for it."""

import hmac
import re
import secrets
import time

from starlette.requests import Request
from starlette.responses import Response

from oxcart.dashboard.web import set_cookie
from oxcart.errors import ConfigurationError

SESSION_SECONDS = 7 * 24 * 3600


def new_token() -> str:
    return secrets.token_urlsafe(24)


class Sessions:
    """A cookie is an expiry signed with the token, so any process with that token can check it."""

    def __init__(self, token: str) -> None:
        if not (isinstance(token, str) and re.fullmatch(r"[!-~]{1,512}", token)):
            raise ConfigurationError(
                "The dashboard's token must be 1 to 512 ASCII characters, with no spaces. "
                "Leave it out to have one made"
            )
        self._token = token

    def is_token(self, given: str) -> bool:
        return _same(given.strip(), self._token)

    def admits(self, request: Request) -> bool:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and self.is_token(bearer):
            return True
        cookie = request.cookies.get(_cookie_name(request), "")
        expiry = cookie.partition(".")[0]
        return _same(cookie, self._signed(expiry)) and int(expiry) > time.time()

    def begin(self, request: Request, response: Response) -> None:
        cookie = self._signed(str(int(time.time()) + SESSION_SECONDS))
        set_cookie(request, response, _cookie_name(request), cookie, SESSION_SECONDS)

    def end(self, request: Request, response: Response) -> None:
        set_cookie(request, response, _cookie_name(request), "", 0)

    def _signed(self, expiry: str) -> str:
        signature = hmac.digest(self._token.encode(), f"session {expiry}".encode(), "sha256")
        return f"{expiry}.{signature.hex()}"


def _cookie_name(request: Request) -> str:
    # Browsers share cookies among the ports of a host, each of which may have a dashboard.
    return f"oxcart_session_{request.url.port or ''}"


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())
