"""The supervisor's side of one runner."""

import contextlib
import math
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from time import monotonic

from oxcart import posix
from oxcart.engine.definition import Executor
from oxcart.model import Claim, Move
from oxcart.policy.outcomes import AbortReason
from oxcart.runner.channel import BufferedWriter, Deadlines, Reader, draw_tickets
from oxcart.runner.messages import Abort, Descriptors, Drop, Finished, Report, Stop
from oxcart.worker.processes import RunnerProcess

KILL_AFTER = 5.0
"""How long a job gets to obey an abort."""
PATIENCE = 0.05
"""A job that has not started between two looks this far apart goes back to the store."""
QUICK = 0.05
"""Only jobs shorter than this are worth prefetching."""
HORIZON = 0.015
"""About this much work is prefetched."""
RAMP = 4
"""How many times over a prefetch may outgrow what has been seen to finish."""
MOST_TICKETS = 4000
"""What fits the smallest pipe."""


class Workload:
    """The jobs that one runner holds for one executor, in the order in which it starts them."""

    def __init__(self, runner: "RunnerHandle", executor: Executor) -> None:
        self.runner = runner
        self.executor = executor
        self.jobs: dict[str, Claim] = {}
        self.slots = 0
        self.accepts = False
        self.is_dropping = False
        """Jobs were taken back, and the runner has not yet said that it forgot them."""
        self.tickets, self._ticket_slot = os.pipe()
        os.set_blocking(self.tickets, False)
        self._issued = self._started_by_then = 0
        self._patience = PATIENCE
        self._mark: tuple[float, int] | None = None
        self._pace = 0.0
        """About how many jobs finished in the last `HORIZON`."""
        self._paced_at = 0.0
        self._ahead = 0.0

    def prefetch(self, now: float) -> int:
        """How many jobs to hold beyond the slots."""
        is_recent = now - self._paced_at < 2 * QUICK
        return math.ceil(self._ahead) if is_recent else 0

    def finished(self, moves: list[Move], now: float) -> list[Claim]:
        self._learn_pace(moves, now)
        pop = self.jobs.pop
        return [pop(move.id) for move in moves]

    def _learn_pace(self, moves: list[Move], now: float) -> None:
        first, last = moves[0], moves[-1]
        self._pace = self._pace * math.exp((self._paced_at - now) / HORIZON) + len(moves)
        self._paced_at, self._ahead, self._patience = now, self._pace, PATIENCE
        if not (first.started_at and last.started_at and last.ended_at):
            return
        if last.ended_at - last.started_at >= QUICK:
            self._pace = self._ahead = 0.0
        else:
            # A runner that waits for the store could finish far more than it has.
            could = HORIZON * len(moves) / max(last.ended_at - first.started_at, 1e-6)
            self._ahead = max(self._pace, min(could, RAMP * self._pace))

    def issue(self, claims: Sequence[Claim], now: float) -> None:
        self.jobs.update({claim.id: claim for claim in claims})
        os.write(self._ticket_slot, bytes(len(claims)))
        self._issued += len(claims)
        self._mark = self._mark or (now, self._issued)

    @property
    def look_at(self) -> float:
        if self._mark is None:
            return math.inf
        # A job that is still on its way down the pipe has not been kept waiting.
        return max(self._mark[0], self.runner.drained_at) + self._patience

    def has_stale_jobs(self, now: float) -> bool:
        if self._mark is None or now < self.look_at:
            return False
        unstarted = posix.unread_bytes(self.tickets)
        is_stale = self._issued - unstarted < self._mark[1]
        self._mark = (now, self._issued) if unstarted else None
        return is_stale

    def take_back(self) -> list[Claim]:
        """The jobs that had not started, and now never will here."""
        unstarted = [self.jobs.popitem()[1] for _ in range(draw_tickets(self.tickets, 2**16))]
        self._mark, self._issued = None, self._issued - len(unstarted)
        if unstarted:
            # On a slow enough machine, no job would ever be left here long enough to start.
            was_in_vain = self._issued == self._started_by_then and len(self.jobs) < self.slots
            self._patience = min(2 * self._patience, KILL_AFTER) if was_in_vain else PATIENCE
            self._started_by_then = self._issued
            self.is_dropping, self._pace, self._ahead = True, 0.0, 0.0
            self.runner.orders.send(Drop(self.executor))
        return unstarted

    def close(self) -> None:
        os.close(self.tickets)
        os.close(self._ticket_slot)


class RunnerHandle:
    def __init__(
        self, executors: Iterable[Executor], embody: Callable[[Descriptors], RunnerProcess]
    ) -> None:
        self.workloads = {executor: Workload(self, executor) for executor in executors}
        self.is_solo = "process" in self.workloads
        self.pid = 0
        """Known once the runner is ready."""
        self.problem: str | None = None
        self.is_retiring = False
        """It gets no more jobs, and is stopped when it has none."""
        self.is_disowned = False
        """Its jobs belonged to a lease that is lost, so their outcomes are void."""
        self.was_killed = False
        self.is_gone = False
        self.kill_at = math.inf
        self.aborts: dict[str, tuple[AbortReason, float]] = {}
        """Why each job was told to stop, and when to give up on its doing so."""
        self.overdue: int | None = None
        self.aborted_move: Move | None = None
        self.busy_since: dict[str, float] = {}
        self.overheard: list[Report] = []
        """Reports that the watchdog has read, and the supervisor has yet to."""
        self._hearing = threading.Lock()
        self.drained_at = 0.0
        """When it last made room in a full pipe."""
        self.given = 0
        self.done = 0
        self.used_at = monotonic()
        self._connect(embody)

    def _connect(self, embody: Callable[[Descriptors], RunnerProcess]) -> None:
        their_orders, orders = posix.roomy_pipe()
        reports, their_reports = posix.roomy_pipe()
        self.orders = BufferedWriter(orders)
        os.set_blocking(reports, False)
        self.reports: Reader[Report] = Reader(reports, Report)
        with tempfile.TemporaryFile() as file:
            file.truncate(Deadlines.SIZE)
            self.deadlines = Deadlines(file.fileno())
            self.deadlines.clear()
            tickets = {
                executor: os.dup(workload.tickets) for executor, workload in self.workloads.items()
            }
            try:
                self.process = embody(
                    Descriptors(their_orders, their_reports, os.dup(file.fileno()), tickets)
                )
            except BaseException:
                self.close()
                raise

    def jobs(self) -> list[Claim]:
        return [
            claim for workload in self.workloads.values() for claim in list(workload.jobs.values())
        ]

    def has_jobs(self) -> bool:
        return any(workload.jobs for workload in self.workloads.values())

    def hear(self) -> list[Report] | None:
        """The new reports, or `None` when the runner is gone and all have been heard."""
        with self._hearing:
            reports, self.overheard = self.overheard, []
            with contextlib.suppress(BlockingIOError):
                return reports or self.reports.receive()
            return []

    def ignores_an_abort(self, now: float) -> bool:
        """For the watchdog, which must not kill for a job whose outcome is merely unread."""
        with self._hearing, contextlib.suppress(BlockingIOError):
            while self.pid and (reports := self.reports.receive()) is not None:
                self.overheard += reports
        finished = {m.id for r in self.overheard if isinstance(r, Finished) for m in r.moves}
        running = {claim.id for claim in self.jobs()} - finished
        return any(now > at and id in running for id, (_, at) in list(self.aborts.items()))

    def abort(self, ids: Iterable[str], reason: AbortReason, patience: float = KILL_AFTER) -> None:
        """Tell started jobs to stop. Safe on any thread."""
        kill_at = monotonic() + patience
        if fresh := [id for id in ids if self.aborts.get(id, (reason, math.inf))[1] > kill_at]:
            for id in fresh:
                # A thread cannot be killed alone, and a cancel is not worth its neighbours.
                is_spared = (
                    reason == "cancel"
                    and "thread" in self.workloads
                    and id in self.workloads["thread"].jobs
                )
                self.aborts[id] = (
                    self.aborts.get(id, (reason,))[0],
                    math.inf if is_spared else kill_at,
                )
            self.orders.send(Abort(fresh, reason))
            self.interrupt()

    def interrupt(self) -> None:
        if self.is_solo and self.pid and not self.was_killed:
            self.process.interrupt(self.pid)

    def stop(self) -> None:
        if self.kill_at == math.inf:
            self.is_retiring, self.kill_at = True, monotonic() + KILL_AFTER
            self.orders.send(Stop())

    def kill(self) -> None:
        """Safe on any thread. The runner's end then shows on its pipe, as any death does."""
        if self.process.can_be_killed:
            self.was_killed = self.is_retiring = True
            self.process.kill()

    def close(self) -> None:
        with self._hearing:
            self.pid = 0
            os.close(self.reports.pipe)
        self.orders.close()
        for workload in self.workloads.values():
            workload.close()
