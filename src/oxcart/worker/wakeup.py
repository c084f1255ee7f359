"""How other threads, and signal handlers, wake the supervisor."""

import contextlib
import socket


class Wakeup:
    def __init__(self) -> None:
        # Sockets, unlike bare descriptors, are harmless to ring after they are closed.
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self.pipe = self._reader.fileno()
        self._has_jobs = self._has_news = False

    def jobs(self) -> None:
        """There may be jobs to claim."""
        if not self._has_jobs:
            self._has_jobs = True
            self.ring()

    def news(self) -> None:
        """Anything may have changed, so even a full worker should ask the store."""
        self._has_news = True
        self.ring()

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._reader.recv(4096)

    def take(self) -> tuple[bool, bool]:
        """Whether there are jobs, and news. A ring that races with this is about the past."""
        has_jobs, has_news = self._has_jobs, self._has_news
        if has_jobs:
            self._has_jobs = False
        if has_news:
            self._has_news = False
        return has_jobs, has_news

    def close(self) -> None:
        self._writer.close()
        self._reader.close()

    def ring(self) -> None:
        with contextlib.suppress(OSError):
            self._writer.send(b"!")
