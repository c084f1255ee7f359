"""Where a worker serves its metrics and health."""

import re
import socket
from typing import NamedTuple, Self

from oxcart.errors import ConfigurationError

LOOPBACK = "127.0.0.1"

_FORM = re.compile(r"(?:(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]{1,253})):)?([0-9]{1,5})", re.IGNORECASE)


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, given: int | str) -> Self:
        match = _FORM.fullmatch(str(given).strip())
        if match is None or int(match[3]) > 65535:
            raise ConfigurationError(
                "The metrics address must be a port up to 65535, or HOST:PORT as in 0.0.0.0:9464 "
                f"or [::]:9464, not {given!r:.80}"
            )
        return cls(match[1] or match[2] or LOOPBACK, int(match[3]))

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
