"""The numbers that stand for a namespace and for its (queue, task) pairs."""

from functools import lru_cache
from hashlib import sha256


@lru_cache(maxsize=10_000)
def number_for(*names: str) -> int:
    """The SQL function `intake` works out a namespace's number in the same way."""
    return int.from_bytes(sha256("\0".join(names).encode()).digest()[:8], signed=True)
