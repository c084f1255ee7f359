"""The runners of one worker: starting and stopping them, hearing from them, burying them."""

from __future__ import annotations

import logging
import math
import select
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING

from oxcart import events, posix
from oxcart.engine.core import Engine
from oxcart.engine.definition import Executor
from oxcart.errors import WorkerError
from oxcart.model import Move
from oxcart.policy import outcomes
from oxcart.policy.ledger import read_ledger
from oxcart.runner import messages
from oxcart.runner.messages import Descriptors
from oxcart.worker.fates import fate
from oxcart.worker.handle import KILL_AFTER, RunnerHandle, Workload
from oxcart.worker.lease import Lease
from oxcart.worker.options import WorkerOptions
from oxcart.worker.processes import ChildProcess, OwnProcess, RunnerProcess
from oxcart.worker.selector import Selector
from oxcart.worker.unsettled import Unsettled
from oxcart.worker.wakeup import Wakeup

if TYPE_CHECKING:
    import asyncio

log = logging.getLogger("oxcart.worker")

IDLE_EXIT = 30.0
"""How long a runner beyond the minimum may go unused."""
FAILED_STARTS = 3
STRAIN_LASTS = 1.0

SOLO: tuple[Executor, ...] = ("process",)
SHARED: tuple[Executor, ...] = ("async", "thread")


class Pool:
    def __init__(
        self,
        engine: Engine,
        options: WorkerOptions,
        lease: Lease,
        selector: Selector,
        unsettled: Unsettled,
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        self.runners: tuple[RunnerHandle, ...] = ()
        """Replaced, never altered, as other threads read it."""
        self.failure: WorkerError | None = None
        self.done = 0
        self._engine = engine
        self._options = options
        self._lease = lease
        self._selector = selector
        self._unsettled = unsettled
        self._loop = loop
        self._failed_starts = 0
        self._may_start_at = 0.0
        self._strained_at = -math.inf

    def workloads(self, executor: Executor) -> list[Workload]:
        return [
            runner.workloads[executor] for runner in self.runners if executor in runner.workloads
        ]

    def has_jobs(self) -> bool:
        return any(runner.has_jobs() for runner in self.runners)

    def is_starting(self) -> bool:
        return any(not runner.pid for runner in self.runners)

    def size(self, executor: Executor) -> int:
        options = self._options
        sizes = {"process": options.max_processes, "async": options.async_jobs}
        return sizes.get(executor, options.threads)

    # Starting and stopping

    def can_grow(self, executor: Executor) -> bool:
        now, kin = monotonic(), self._active(executor == "process")
        if now < self._may_start_at or self.failure:
            return False
        starting = sum(not runner.pid for runner in kin)
        if executor == "process":
            return self._processes() < self._options.max_processes and starting < max(
                1, len(kin) - starting
            )
        is_strained = now - self._strained_at < STRAIN_LASTS and not self._options.embedded
        return not kin or (is_strained and not starting and len(kin) < self._options.max_processes)

    def grow(self, executor: Executor) -> None:
        executors = SOLO if executor == "process" else SHARED
        self._strained_at = -math.inf
        try:
            self.runners += (RunnerHandle(executors, self._embodiment(executors)),)
        except OSError as error:
            self._failed_to_start(executor == "process", f"{error}", is_lasting=False)

    def tend(self, now: float, is_stopping: bool) -> None:
        """Keep the minimum of runners, and stop those that are spent or no longer needed."""
        least = {
            True: self._options.min_processes if self._selector.served.get("process") else 0,
            False: int(any(self._selector.served.get(executor) for executor in SHARED)),
        }
        for runner in reversed(self.runners):
            runner.process.tend(runner.pid)
            if self._is_spent(runner):
                self.retire(runner)
            if runner.has_jobs():
                runner.used_at = now
                runner.busy_since = {c.id: runner.busy_since.get(c.id, now) for c in runner.jobs()}
            elif runner.is_retiring or (
                now - runner.used_at > IDLE_EXIT
                and len(self._active(runner.is_solo)) > least[runner.is_solo]
            ):
                runner.stop()
        for is_solo, count in least.items():
            if not is_stopping and now >= self._may_start_at and not self.failure:
                for _ in range(
                    count - (self._processes() if is_solo else len(self._active(False)))
                ):
                    self.grow("process" if is_solo else "async")

    def retire(self, runner: RunnerHandle) -> None:
        runner.is_retiring = True
        if not runner.has_jobs():
            runner.stop()

    def disown_all(self) -> None:
        for runner in self.runners:
            self.take_back(runner)
            runner.is_disowned = runner.is_retiring = True
            runner.abort([claim.id for claim in runner.jobs()], "shutdown")
            runner.kill()

    def close(self, wakeup: Wakeup) -> None:
        """Stop every runner, giving each the time to leave its lifespan."""
        give_up_at = monotonic() + KILL_AFTER + 1
        for runner in self.runners:
            runner.stop()
            if runner.has_jobs() or (not runner.pid and not self._engine.settings.lifespan):
                runner.kill()
        while self.runners and monotonic() < give_up_at:
            if self.wait(wakeup.pipe, give_up_at - monotonic()):
                wakeup.answer()

    # Jobs

    def take_back(self, runner: RunnerHandle) -> None:
        for workload in runner.workloads.values():
            self._take_back(workload)

    def take_back_stale(self, now: float) -> None:
        for runner in self.runners:
            for workload in runner.workloads.values():
                if (
                    workload.has_stale_jobs(now)
                    and self._take_back(workload)
                    and len(workload.jobs) < workload.slots
                ):
                    # It had slots to spare and still did not start them: its process is saturated.
                    self._strained_at = now

    def look_at(self) -> float:
        """When to call `take_back_stale` next."""
        workloads = [workload for runner in self.runners for workload in runner.workloads.values()]
        return min([workload.look_at for workload in workloads], default=math.inf)

    def cancel(self, is_cancelled: Callable[[str, int], bool]) -> None:
        def cancelled(runner: RunnerHandle) -> list[str]:
            claims = (claim for claim in runner.jobs() if claim.id not in runner.aborts)
            return [claim.id for claim in claims if is_cancelled(claim.id, claim.seq)]

        for runner in filter(cancelled, self.runners):
            self.take_back(runner)
            runner.abort(cancelled(runner), "cancel")

    def _take_back(self, workload: Workload) -> bool:
        unstarted = workload.take_back()
        workload.runner.given -= len(unstarted)
        if not workload.runner.is_disowned:
            self._unsettled.hand_back(unstarted)
        return bool(unstarted)

    # Hearing from runners

    def wait(self, doorbell: int, timeout: float) -> bool:
        """Wait for a runner or the doorbell, and take in all reports. Says whether it rang."""
        poller, readers = select.poll(), {runner.reports.pipe: runner for runner in self.runners}
        poller.register(doorbell, select.POLLIN)
        for pipe, runner in readers.items():
            poller.register(pipe, select.POLLIN)
            if runner.orders.unsent:
                poller.register(runner.orders.pipe, select.POLLOUT)
        ready = [pipe for pipe, _ in poller.poll(max(0.0, timeout) * 1000)]
        for pipe, runner in readers.items():
            if runner.orders.pipe in ready:
                runner.orders.flush()
                runner.drained_at = monotonic()
                if runner.aborts:
                    runner.interrupt()
            if pipe in ready or runner.overheard:
                self._hear(runner)
        return doorbell in ready

    def _hear(self, runner: RunnerHandle) -> None:
        reports = runner.hear()
        if reports is None:
            return self._reap(runner)
        finished: dict[Executor, list[Move]] = {executor: [] for executor in runner.workloads}
        for report in reports:
            if type(report) is messages.Finished:
                finished[report.executor] += report.moves
            else:
                self._hear_rarer(runner, report)
        for executor, moves in finished.items():
            if moves:
                self._finish(runner.workloads[executor], moves)
        if runner.is_gone:
            self._reap(runner)

    def _finish(self, workload: Workload, moves: list[Move]) -> None:
        runner, now = workload.runner, monotonic()
        claims = workload.finished(moves, now)
        runner.used_at = now
        runner.done += len(moves)
        if not runner.is_disowned:
            self.done += len(moves)
            self._unsettled.claims += claims
            self._unsettled.moves += moves
        for move in moves if runner.aborts else ():
            runner.aborts.pop(move.id, None)
        if runner.is_retiring or self._is_spent(runner):
            self.retire(runner)

    def _is_spent(self, runner: RunnerHandle) -> bool:
        """Whether it has started the last job that it is allowed."""
        if not runner.process.can_be_killed or runner.given < (self._options.max_jobs or math.inf):
            return False
        return not any(
            posix.unread_bytes(workload.tickets) for workload in runner.workloads.values()
        )

    def _hear_rarer(self, runner: RunnerHandle, report: messages.Report) -> None:
        match report:
            case messages.Ready(pid):
                runner.pid, runner.used_at, self._failed_starts = pid, monotonic(), 0
            case messages.Failed(error):
                runner.problem = error
            case messages.Dropped(executor):
                runner.workloads[executor].is_dropping = False
            case messages.Progressed(id, fraction, message) if not runner.is_disowned:
                self._unsettled.note_progress(id, fraction, message)
            case messages.Started(id):
                for claim in filter(
                    None, (workload.jobs.get(id) for workload in runner.workloads.values())
                ):
                    attempt = read_ledger(claim.ledger).spent + 1
                    self._engine.bus.emit(events.JobStarted(id, claim.task, claim.queue, attempt))
            case messages.Aborted(move):
                runner.aborted_move = move
                self.take_back(runner)
                runner.stop()
            case messages.Gone():
                runner.is_gone = True
            case messages.OverMemory():
                self.take_back(runner)
                self.retire(runner)

    def _reap(self, runner: RunnerHandle) -> None:
        cause, was_ready = runner.process.reap(runner.pid), bool(runner.pid)
        self.take_back(runner)
        started = runner.jobs()
        self.runners = tuple(other for other in self.runners if other is not runner)
        runner.close()
        if not was_ready and not runner.is_retiring:
            problem = runner.problem or f"its process {cause}"
            self._failed_to_start(runner.is_solo, problem, is_lasting=runner.problem is not None)
        elif runner.problem and was_ready:
            log.error("A runner failed as it stopped: %s", runner.problem)
        elif not runner.is_retiring:
            log.warning("A runner %s, with %d jobs in flight", cause, len(started))
        for claim in () if runner.is_disowned else started:
            move = fate(runner, claim, self._engine.registry.tasks[claim.task], self._lease, cause)
            self._unsettled.add(claim, move)
            self._unsettled.recoveries += outcomes.is_recovery(move)

    def _failed_to_start(self, is_solo: bool, problem: str, is_lasting: bool) -> None:
        self._failed_starts += 1
        if any(runner.pid for runner in self._active(is_solo)):
            log.error("A runner could not start, so the pool will not grow for now: %s", problem)
            self._may_start_at = monotonic() + (IDLE_EXIT if is_lasting else 1)
        elif is_lasting or self._failed_starts >= FAILED_STARTS + self._options.min_processes:
            self.failure = self.failure or WorkerError(f"A runner could not start: {problem}")
        else:
            self._may_start_at = monotonic() + 0.2 * self._failed_starts

    def _processes(self) -> int:
        """Those that are leaving still count while they run a job, or the cap would not hold."""
        return sum(r.is_solo and (not r.is_retiring or r.has_jobs()) for r in self.runners)

    def _active(self, is_solo: bool) -> list[RunnerHandle]:
        return [r for r in self.runners if r.is_solo == is_solo and not r.is_retiring]

    def _embodiment(
        self, executors: tuple[Executor, ...]
    ) -> Callable[[Descriptors], RunnerProcess]:
        engine, options = self._engine, self._options
        if options.embedded and executors is SHARED:
            return lambda fds: OwnProcess(engine, fds, self._loop)
        tasks = sorted(
            task for executor in executors for task in self._selector.served.get(executor, ())
        )
        return lambda fds: ChildProcess(
            engine, fds, tasks, self._lease.life_lock.fd, options.max_memory
        )
