"""Asking for jobs, and getting those that arrive to the right runners."""

from time import monotonic

from oxcart.engine.definition import Executor
from oxcart.model import Claim, Offer, Want
from oxcart.worker.balancer import Balancer
from oxcart.worker.pool import Pool
from oxcart.worker.selector import Selector
from oxcart.worker.unsettled import Unsettled


class Dispatcher:
    def __init__(
        self, selector: Selector, balancer: Balancer, pool: Pool, unsettled: Unsettled
    ) -> None:
        self.is_open = False
        """Whether the worker may take on jobs."""
        self.suspects: list[Claim] = []
        """Held jobs that wait for a process to themselves."""
        self._selector = selector
        self._balancer = balancer
        self._pool = pool
        self._unsettled = unsettled

    def want(self, executor: Executor, among: frozenset[str] | None = None) -> Want | None:
        """With no room, a want for no jobs still learns whether the pool should grow."""
        most_suspects = 1 if executor == "process" else self._pool.size(executor)
        if not self.is_open or len(self.suspects) >= most_suspects:
            return None
        count, free = self._balancer.room(executor, monotonic())
        if not count and not self._pool.can_grow(executor):
            return None
        return self._selector.want(executor, count, free, among)

    def place(
        self, executor: Executor, want: Want, offer: Offer, store_now: float, was_outdated: bool
    ) -> None:
        if offer.claims:
            usual, suspects = self._selector.screen(executor, offer.claims, store_now, was_outdated)
            self.suspects += suspects
            if usual:
                self._unsettled.hand_back(self._balancer.feed(executor, usual, monotonic()))
        self._balancer.heard(executor, want, offer)
        if offer.more and len(offer.claims) >= want.free and self._pool.can_grow(executor):
            self._pool.grow(executor)

    def place_suspects(self) -> None:
        if not self.suspects:
            return
        now = monotonic()
        if free := self._balancer.room("process", now)[1]:
            self.suspects[:free] = self._balancer.feed("process", self.suspects[:free], now)
        elif self._pool.can_grow("process"):
            self._pool.grow("process")

    def take_back_all(self) -> None:
        """Give up every job that has not started."""
        for runner in self._pool.runners:
            self._pool.take_back(runner)
        self._hand_back_suspects()

    def obey_controls(self) -> None:
        """Apply cancels and pauses to the jobs that are already here."""
        selector, pool, controls = self._selector, self._pool, self._selector.controls
        if controls.cancels:
            pool.cancel(controls.is_cancelled)
        if controls.cancels or controls.pauses.all:
            self._hand_back_suspects()
            for runner in pool.runners:
                if any(map(selector.is_paused, runner.jobs())):
                    pool.take_back(runner)

    def held_ids(self) -> set[str]:
        runners = (runner for runner in self._pool.runners if not runner.is_disowned)
        running = (claim.id for runner in runners for claim in runner.jobs())
        return {claim.id for claim in self.suspects}.union(running)

    def _hand_back_suspects(self) -> None:
        self._unsettled.hand_back(self.suspects)
        self.suspects.clear()
