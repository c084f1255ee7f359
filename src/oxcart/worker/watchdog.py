"""Deadlines that must hold even while the supervisor is waiting for the store."""

import threading
from time import monotonic

from oxcart.worker.handle import KILL_AFTER, RunnerHandle
from oxcart.worker.lease import Lease
from oxcart.worker.pool import Pool
from oxcart.worker.selector import Selector

TICK = 0.1


class Watchdog:
    def __init__(self, pool: Pool, lease: Lease, selector: Selector) -> None:
        self._pool = pool
        self._lease = lease
        self._selector = selector
        self._is_over = threading.Event()
        threading.Thread(target=self._watch, name="oxcart-watchdog", daemon=True).start()

    def end(self) -> None:
        self._is_over.set()

    def _watch(self) -> None:
        while not self._is_over.wait(TICK):
            now = monotonic()
            for runner in self._pool.runners:
                if not self._lease.is_fresh:
                    self._stop_limited_jobs(runner)
                self._enforce(runner, now)

    def _enforce(self, runner: RunnerHandle, now: float) -> None:
        deadline, seq = runner.deadlines.first_due()
        if now > deadline + KILL_AFTER and not runner.was_killed:
            runner.overdue = seq
            runner.kill()
        elif now > runner.kill_at or runner.ignores_an_abort(now):
            runner.kill()
        elif now > deadline or runner.aborts:
            runner.interrupt()

    def _stop_limited_jobs(self, runner: RunnerHandle) -> None:
        """Others may soon be given these jobs' slots, so they must be over before the lease is."""
        limited = [claim.id for claim in runner.jobs() if self._selector.holds_a_slot(claim)]
        runner.abort(limited, "shutdown", patience=self._lease.length / 10)
