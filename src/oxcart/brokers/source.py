"""All of an app's broker queues, as one source of jobs for a worker."""

from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from oxcart.brokers.binding import Binding
from oxcart.brokers.poller import REST, Poller
from oxcart.brokers.status import ROLE
from oxcart.engine.core import Engine
from oxcart.model import Claim, Exchanged, Move, Offer, Want
from oxcart.stores.claiming import queues_in_turn
from oxcart.worker.chores.chore import WorkerView
from oxcart.worker.sources import Source

LAST_POLL = 1.5
"""How long a stopping worker waits for a receive to return, so as to release what it brings."""


class BrokerSource(Source):
    def __init__(self, worker: WorkerView, bindings_of: Callable[[Engine], list[Binding]]) -> None:
        super().__init__(worker)
        self.tasks = frozenset()
        self._bindings_of = bindings_of
        self._pollers: dict[str, Poller] = {}
        self._registry_version = -1
        self._follow_registry()

    def run(self) -> float:
        self._follow_registry()
        for poller in self._pollers.values():
            poller.tend()
        return REST

    def take(self, want: Want) -> Offer:
        claims: list[Claim] = []
        has_more = False
        for queue in queues_in_turn(self._pollers, want):
            poller = self._pollers[queue]
            if poller.binding.definition.name in want.tasks:
                claims += poller.take(want.count - len(claims), max(0, want.free - len(claims)))
                has_more |= poller.has_more
        return Offer(claims, more=has_more and len(claims) >= want.count)

    def settle(
        self, claims: Sequence[Claim], moves: Sequence[Move]
    ) -> tuple[list[Claim], list[Move]]:
        for poller in self._pollers.values():
            names = poller.binding.definition.names
            if own := [m for claim, m in zip(claims, moves, strict=True) if claim.task in names]:
                poller.settle(own)
            if moves:
                poller.expect_more()
        return [], []

    def notice(self, exchanged: Exchanged, claims: Sequence[Claim], moves: Sequence[Move]) -> None:
        for poller in self._pollers.values() if moves else ():
            poller.expect_more()

    def wind_down(self) -> None:
        for poller in self._pollers.values():
            poller.wind_down()

    def disown(self) -> None:
        for poller in self._pollers.values():
            poller.disown()

    def is_busy(self) -> bool:
        return any(poller.is_busy() for poller in self._pollers.values())

    def presence(self) -> tuple[str, Any]:
        return ROLE, {queue: poller.status() for queue, poller in self._pollers.copy().items()}

    def close(self) -> None:
        deadline = monotonic() + LAST_POLL
        self.wind_down()
        for poller in self._pollers.values():
            poller.close(deadline)

    def _follow_registry(self) -> None:
        if self._registry_version == self.engine.registry.version:
            return
        self._registry_version, queues = self.engine.registry.version, self.worker.options.queues
        for binding in self._bindings_of(self.engine):
            if binding.queue not in self._pollers and (queues is None or binding.queue in queues):
                self._pollers[binding.queue] = Poller(self.worker, binding)
                self.tasks |= frozenset(binding.definition.names)
