"""All of an app's broker queues, as one source of jobs for a worker."""

from collections.abc import Sequence
from time import monotonic
from typing import Any

from oxcart.brokers.binding import bindings_of
from oxcart.brokers.polling.poller import REST, Poller
from oxcart.brokers.status import ROLE
from oxcart.model import Claim, Exchanged, Move, Offer, Want
from oxcart.stores.claiming import queues_in_turn
from oxcart.worker.chores.chore import WorkerView
from oxcart.worker.sources import Source

LAST_POLL = 1.5
"""How long a stopping worker waits for a receive to return, so as to release what it brings."""


class BrokerSource(Source):
    def __init__(self, worker: WorkerView) -> None:
        super().__init__(worker)
        self.tasks = frozenset()
        self._pollers: dict[str, Poller] = {}
        self._registry_version = -1
        self._start_new_pollers()

    def run(self) -> float:
        self._start_new_pollers()
        for poller in self._pollers.values():
            poller.hand_back_idle()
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
        ready_claims, ready_moves = list[Claim](), list[Move]()
        for poller in self._pollers.values():
            for outcomes in poller.jobs.settle(*_belonging_to(poller, claims, moves)):
                ready_claims += outcomes.claims
                ready_moves += outcomes.moves
        return ready_claims, ready_moves

    def notice(self, exchanged: Exchanged, claims: Sequence[Claim], moves: Sequence[Move]) -> None:
        for poller in self._pollers.values() if moves else ():
            # Any job that has ended may have published others.
            poller.jobs.expect_more_by(monotonic())
            if own := _belonging_to(poller, claims, moves)[1]:
                poller.jobs.recorded(own)

    def wind_down(self) -> None:
        for poller in self._pollers.values():
            poller.wind_down()

    def disown(self) -> None:
        for poller in self._pollers.values():
            poller.jobs.disown()

    def is_busy(self) -> bool:
        return any(poller.is_busy() for poller in self._pollers.values())

    def presence(self) -> tuple[str, Any]:
        return ROLE, {queue: poller.status() for queue, poller in self._pollers.copy().items()}

    def close(self) -> None:
        deadline = monotonic() + LAST_POLL
        self.wind_down()
        for poller in self._pollers.values():
            poller.close(deadline)

    def _start_new_pollers(self) -> None:
        if self._registry_version == self.engine.registry.version:
            return
        self._registry_version, queues = self.engine.registry.version, self.worker.options.queues
        for binding in bindings_of(self.engine):
            if binding.queue not in self._pollers and (queues is None or binding.queue in queues):
                self._pollers[binding.queue] = Poller(self.worker, binding)
                self.tasks |= frozenset(binding.definition.names)


def _belonging_to(
    poller: Poller, claims: Sequence[Claim], moves: Sequence[Move]
) -> tuple[list[Claim], list[Move]]:
    names = poller.binding.definition.names
    own = [n for n, claim in enumerate(claims) if claim.task in names]
    return [claims[n] for n in own], [moves[n] for n in own]
