"""Checking an endpoint's URL. Any part past the host may be a secret, so no message shows it."""

import base64
import re
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes, urlsplit

from oxcart.errors import ConfigurationError

MAX_URL = 2048

_HOST_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*([a-z0-9_-]{1,63})\.?")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_LEFT_AS_TYPED = "%/?:@!$&'()*+,;=[]"


class Target(NamedTuple):
    host: str
    origin: str
    """The scheme, host and port: all of a URL that is safe to show."""
    url: str
    """The origin, path and query, percent-encoded."""
    password: str
    basic_auth: str
    """The user and password as an Authorization header, if there are any."""


def checked_url(url: str) -> Target:
    # Raised outside the `except`, as the parser's own error may quote a password.
    try:
        return _parse(url)
    except ConfigurationError as error:
        problem = str(error)
    except ValueError:
        problem = "has a malformed host or port"
    raise ConfigurationError(
        f"An endpoint's URL {problem}. It should look like 'https://partner.example/hooks'"
    )


def _parse(url: str) -> Target:
    if not isinstance(url, str) or len(url) > MAX_URL:
        raise ConfigurationError(f"must be a str of at most {MAX_URL:,} characters")
    if not url.isprintable() or " " in url or "\\" in url or "#" in url:
        raise ConfigurationError("has a space, control character, \\ or #; percent-encode it")
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ConfigurationError("must start with https:// or http://, and then a host")
    if parts.port == 0:
        raise ConfigurationError("has port 0")
    host, port = _host(parts.hostname), f":{parts.port}" if parts.port else ""
    origin = f"{parts.scheme}://{host}{port}"
    resource = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    user, password = unquote_to_bytes(parts.username or ""), unquote_to_bytes(parts.password or "")
    return Target(
        parts.hostname,
        origin,
        origin + quote(resource, safe=_LEFT_AS_TYPED),
        password.decode(errors="replace"),
        "Basic " + base64.b64encode(user + b":" + password).decode() if user or password else "",
    )


def _host(host: str) -> str:
    if ":" in host:
        return f"[{IPv6Address(host)}]"
    if not (name := _HOST_NAME.fullmatch(host)) or len(host) > 253:
        raise ConfigurationError("has a malformed host (write a non-ASCII one in its xn-- form)")
    # Resolvers read 2130706433, 0x7f.1 and 0177.0.0.1 as addresses, though few people would.
    return str(IPv4Address(host)) if _NUMBER.fullmatch(name[1]) else host
