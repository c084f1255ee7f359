"""All the endpoints of one webhook: those declared in code, and those in the store."""

import threading
import weakref
from collections.abc import Iterable, Sequence
from functools import lru_cache

from oxcart import posix
from oxcart.engine.bridge import Merger, twin
from oxcart.engine.controls import until_no_conflict
from oxcart.engine.core import Engine
from oxcart.errors import ConfigurationError, UsageError
from oxcart.stores.contract import Store
from oxcart.webhooks.endpoint import Endpoint, checked_id
from oxcart.webhooks.patterns import Trie
from oxcart.webhooks.records import EndpointRecords

PARSED_ENDPOINTS = 4096

_CACHES: "weakref.WeakSet[_PatternCache]" = weakref.WeakSet()


class EndpointSet:
    """`webhook.endpoints`. A change holds for every event fired, and attempt begun, after it."""

    def __init__(self, engine: Engine, webhook: str, declared: Iterable[Endpoint]) -> None:
        self.declared = _by_id(declared)
        self._patterns = Trie()
        for endpoint in self.declared.values():
            for pattern in endpoint.events:
                self._patterns.add(pattern, endpoint.id)
        self._records = EndpointRecords(engine, webhook)
        self._cache = _PatternCache(engine, self._records)
        self._parse = lru_cache(PARSED_ENDPOINTS)(Endpoint.from_record)
        self._reads: Merger[str, Endpoint | None] = Merger(self._read)

    def add(self, endpoint: Endpoint, *, replace: bool = False) -> Endpoint:
        """Store an endpoint. One that has the same id but differs gives way only to `replace`."""
        id = self._stored_id(_checked(endpoint))
        old = until_no_conflict(self._records.write, id, endpoint, overwrite=replace)
        if not replace and old not in (None, endpoint.to_record()):
            raise UsageError(
                f"Endpoint {id!r} exists with other settings. Pass replace=True to change it, or "
                "give this one another id="
            )
        return endpoint

    def remove(self, endpoint: Endpoint | str) -> bool:
        """Delete an endpoint, and say whether it existed. Its pending deliveries fail."""
        id = self._stored_id(endpoint)
        return until_no_conflict(self._records.write, id, None, overwrite=True) is not None

    def get(self, id: str) -> Endpoint | None:
        return self.declared.get(checked_id(id)) or self._read([id])[0]

    async def aget(self, id: str) -> Endpoint | None:
        """The async twin of `get`. Calls made at about the same time share one read."""
        return self.declared.get(id) or await self._reads.submit(checked_id(id))

    def matching(self, event: str) -> list[str]:
        """The ids of the endpoints that want an event, in the order of `list`."""
        stored = self._cache.match(event).difference(self.declared)
        return sorted(self._patterns.match(event)) + sorted(stored)

    def _read(self, ids: Sequence[str]) -> list[Endpoint | None]:
        stored = self._records.read(set(ids))
        return [self._parse(stored[id]) if id in stored else None for id in ids]

    def _stored_id(self, endpoint: Endpoint | str) -> str:
        id = endpoint.id if isinstance(endpoint, Endpoint) else checked_id(endpoint)
        if id in self.declared:
            raise UsageError(f"Endpoint {id!r} is declared in code, so change or remove it there")
        return id

    # Last, since from here on its name hides the built-in one.
    def list(self) -> list[Endpoint]:
        """The declared endpoints and then the stored ones, each by id."""
        stored = self._records.read_all()
        return [self.declared[id] for id in sorted(self.declared)] + [
            Endpoint.from_record(stored[id]) for id in sorted(stored) if id not in self.declared
        ]

    aadd = twin(add)
    aremove = twin(remove)
    alist = twin(list)


class _PatternCache:
    """The patterns of the stored endpoints, brought up to date before each match."""

    def __init__(self, engine: Engine, records: EndpointRecords) -> None:
        self._engine = engine
        self._records = records
        self._lock = threading.Lock()
        self._store: Store | None = None
        self._head = ""
        self._events: dict[str, tuple[str, ...]] = {}
        self._patterns = Trie()
        _CACHES.add(self)

    def match(self, event: str) -> set[str]:
        head = self._records.head()
        with self._lock:
            if head != self._head or self._store is not self._engine.backend:
                self._catch_up()
            return self._patterns.match(event)

    def after_fork(self) -> None:
        if self._lock.locked():
            self._lock, self._store = threading.Lock(), None

    def _catch_up(self) -> None:
        # The head is read first, so a change that overtakes these reads is fetched again.
        store, head = self._engine.backend, self._records.head()
        changed = self._records.changed_since(self._head) if store is self._store else None
        stored = self._records.read_all() if changed is None else self._records.read(changed)
        self._store = None  # Should this be cut short, the next match starts afresh.
        if changed is None:
            self._events, self._patterns = {}, Trie()
        for id in changed or ():
            for pattern in self._events.pop(id, ()):
                self._patterns.remove(pattern, id)
        for id, record in stored.items():
            self._events[id] = Endpoint.events_in(record)
            for pattern in self._events[id]:
                self._patterns.add(pattern, id)
        self._store, self._head = store, head


def _by_id(endpoints: Iterable[Endpoint]) -> dict[str, Endpoint]:
    if not isinstance(endpoints, Iterable):
        raise ConfigurationError("endpoints must be a list of Endpoint(...)")
    found: dict[str, Endpoint] = {}
    for endpoint in map(_checked, endpoints):
        if endpoint.id in found:
            raise ConfigurationError(
                f"Two endpoints have the id {endpoint.id!r}, which by default follows from the "
                "URL. Merge their events, or give each an id="
            )
        found[endpoint.id] = endpoint
    return found


def _checked(endpoint: Endpoint) -> Endpoint:
    if not isinstance(endpoint, Endpoint):
        raise ConfigurationError(
            f"An endpoint must be an Endpoint(url, secret=...), not a {type(endpoint).__name__}"
        )
    return endpoint


def _forget_threads() -> None:
    for cache in _CACHES:
        cache.after_fork()


posix.after_fork(_forget_threads)
