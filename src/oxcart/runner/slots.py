"""The slots of a shared runner: many async jobs on one loop, or jobs on threads."""

import asyncio
import contextvars
import math
import queue
import threading
import types
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator
from time import monotonic, thread_time
from typing import Any

from oxcart.engine.definition import Executor
from oxcart.jobcontext import Context
from oxcart.model import Claim, Move
from oxcart.runner.attempts import Attempts
from oxcart.runner.channel import Deadlines, draw_tickets
from oxcart.runner.messages import Abort, Dropped, Finished, Jobs

MOST_DRAWN = 32
"""A job with a ticket cannot be taken back, so few are drawn ahead of starting."""
BREATH = 0.001
"""For how long jobs that never await may keep the loop from its other work."""
GATHER = 0.002
GATHERINGS = 5
INSTANT = 0.0001
STREAK = 8
MOST_UNSENT = 500
UNSENT_SHARE = 2

_OVER = object()
_Steps = Generator[Any, Any, None]


class Slots(ABC):
    executor: Executor

    def __init__(self, attempts: Attempts, tickets: int, variables: contextvars.Context) -> None:
        self.pending: deque[Claim] = deque()
        self.live: dict[str, Context] = {}
        """The jobs whose tickets are drawn, and which have not finished."""
        self._attempts = attempts
        self._tickets = tickets
        self._variables = variables
        self._size = 0
        self._is_closed = False
        self._drawn: deque[Context] = deque()
        self._done: deque[Move] = deque()
        self._lock = threading.Lock()

    @abstractmethod
    def wake(self) -> None:
        """Have pending jobs started. Safe on any thread."""

    def is_busy(self) -> bool:
        with self._lock:
            return bool(self.pending or self.live)

    def offer(self, jobs: Jobs) -> None:
        self._size = jobs.slots
        self.pending.extend(jobs.claims)
        self.wake()

    def drop(self) -> None:
        with self._lock:
            self.pending.clear()
        self._attempts.report(Dropped(self.executor))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True

    def abort(self, order: Abort) -> None:
        with self._lock:
            contexts = [context for id in order.ids if (context := self.live.get(id))]
        for context in contexts:
            context.abort(order.reason)

    def tick(self, now: float) -> None:
        for context in list(self.live.values()):
            if now >= context.deadline:
                context.abort("timeout")
        self.flush()

    def flush(self) -> None:
        if self._done:
            with self._lock:
                take = self._done.popleft
                moves = [take() for _ in range(len(self._done))]
            if moves:
                self._attempts.report_if_over_memory()
                self._attempts.report(Finished(self.executor, moves))

    def _draw(self) -> bool:
        """Reserve slots for some pending jobs. Says whether any are now ready to start."""
        with self._lock:
            wanted = min(self._size - len(self.live), len(self.pending), MOST_DRAWN)
            if wanted > 0 and not self._is_closed:
                context_for, take, live = (
                    self._attempts.context_for,
                    self.pending.popleft,
                    self.live,
                )
                for _ in range(draw_tickets(self._tickets, wanted)):
                    claim = take()
                    context = live[claim.id] = context_for(claim)
                    self._drawn.append(context)
        return bool(self._drawn)

    def _could_start_more(self) -> bool:
        return bool(self._drawn or (self.pending and len(self.live) < self._size))


class AsyncSlots(Slots):
    """One asyncio task, the pump, starts job after job. When a job awaits, that task stays with it
    and a new pump takes over. So a job that never awaits costs no task of its own.
    """

    executor = "async"

    def __init__(
        self, attempts: Attempts, tickets: int, variables: contextvars.Context, deadlines: Deadlines
    ) -> None:
        super().__init__(attempts, tickets, variables)
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._cells = deadlines.cells
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_pumping = False
        self._will_flush = False
        self._awaited = 0

    def wake(self) -> None:
        self._awaited = 0
        if threading.get_ident() == self._loop_thread:
            self._start_pump()
        else:
            self._loop.call_soon_threadsafe(self._start_pump)

    def drop(self) -> None:
        # Answering from the loop means that a blocked one is sent no more jobs.
        self._loop.call_soon_threadsafe(super().drop)

    def tick(self, now: float) -> None:
        super().tick(now)
        waiting = ((context.deadline, context.claim.seq) for context in list(self.live.values()))
        self._cells[Deadlines.WAITING], self._cells[Deadlines.WAITING + 1] = min(
            waiting, default=(math.inf, 0)
        )

    def _start_pump(self) -> None:
        if not self._is_pumping and self._could_start_more():
            self._is_pumping = True
            task = self._loop.create_task(self._pump())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _pump(self) -> None:
        attempts, drawn, cells, live = self._attempts, self._drawn, self._cells, self.live
        fresh_variables, finish = self._variables.copy, self._done.append
        task, breathe_at = asyncio.current_task(), monotonic() + BREATH
        assert task is not None
        while drawn or self._draw():
            context, variables = drawn.popleft(), fresh_variables()
            cells[Deadlines.EXECUTING + 1] = context.claim.seq
            cells[Deadlines.EXECUTING] = attempts.start(context)
            attempt = attempts.arun(context, finish).__await__()
            if (awaited := variables.run(next, attempt, _OVER)) is not _OVER:
                return await self._stay_with(context, variables, attempt, awaited)
            del live[context.claim.id]
            if context.started > breathe_at or task.cancelling():
                break
        else:
            # Jobs still pending have lost their tickets, and another pump would only spin.
            self._is_pumping, cells[Deadlines.EXECUTING] = False, math.inf
            return self.flush()
        self._hand_over()
        # With plenty left to run, fewer and larger reports cost the supervisor and the store less.
        if len(self._done) * UNSENT_SHARE >= len(self.pending):
            self.flush()

    async def _stay_with(
        self, context: Context, variables: contextvars.Context, attempt: _Steps, awaited: Any
    ) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._hand_over()
        context.on_abort(lambda: self._loop.call_soon_threadsafe(task.cancel))
        await self._resume(context, variables, attempt, awaited)
        del self.live[context.claim.id]
        self._start_pump()
        self._flush_soon()

    def _flush_soon(self) -> None:
        """While most jobs are still running, those that finish close together share a message."""
        # Those that were last reported count as running, since their successors are on the way.
        if not self.live or len(self._done) >= len(self.live) + self._awaited:
            self._awaited += len(self._done)
            self.flush()
        elif not self._will_flush:
            self._will_flush = True
            self._gather(GATHERINGS)

    def _gather(self, times: int) -> None:
        self._loop.call_later(GATHER, self._gathered, times, thread_time())

    def _gathered(self, times: int, cpu_before: float) -> None:
        # A loop that has its hands full gains nothing from new jobs, and much from larger batches.
        if times > 1 and self._done and thread_time() - cpu_before > GATHER / 2:
            return self._gather(times - 1)
        self._will_flush = False
        self.flush()

    def _hand_over(self) -> None:
        self._is_pumping, self._cells[Deadlines.EXECUTING] = False, math.inf
        self._start_pump()

    @types.coroutine
    def _resume(
        self,
        context: Context,
        variables: contextvars.Context,
        attempt: _Steps,
        awaited: Any,
    ) -> _Steps:
        """Await an attempt that has begun, keeping it in its own context variables."""
        while True:
            try:
                step, value = attempt.send, (yield awaited)
            except GeneratorExit:
                raise
            except BaseException as error:
                step, value = attempt.throw, error
            self._cells[Deadlines.EXECUTING + 1] = context.claim.seq
            self._cells[Deadlines.EXECUTING] = context.deadline
            try:
                awaited = variables.run(step, value)
            except StopIteration:
                return
            finally:
                self._cells[Deadlines.EXECUTING] = math.inf


class ThreadSlots(Slots):
    """Each thread that starts a job wakes one more, so that no job waits for a sleeping thread.

    Instant jobs would spend their time passing the GIL about, so a streak of them stays on one
    thread. If one of them turns out slow, the next tick brings help.
    """

    executor = "thread"

    def __init__(self, attempts: Attempts, tickets: int, variables: contextvars.Context) -> None:
        super().__init__(attempts, tickets, variables)
        self._calls: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._threads = 0
        self._sleepers = 0
        self._is_waking = False
        self._streak = 0
        self._started_at = 0.0

    def wake(self) -> None:
        with self._lock:
            if self._is_waking or self._streak >= STREAK:
                return
            self._is_waking = True
            # With every thread awake, the first to run out of jobs takes the call.
            if self._sleepers > 0 or self._threads >= self._size:
                self._sleepers -= 1
                self._calls.put(True)
                return
            self._threads += 1
        threading.Thread(target=self._work, name="oxcart-job", daemon=True).start()

    def tick(self, now: float) -> None:
        super().tick(now)
        if now - self._started_at > 10 * BREATH and self._could_start_more():
            self._streak = 0
            self.wake()

    def close(self) -> None:
        super().close()
        self._calls.put(False)

    def _work(self) -> None:
        while True:
            self._is_waking = False
            self._run_while_there_are_jobs()
            # Jobs that arrived during the streak woke nobody.
            self._streak = 0
            self._run_while_there_are_jobs()
            with self._lock:
                self._sleepers += 1
            if not self._calls.get():
                return self.close()

    def _run_while_there_are_jobs(self) -> None:
        attempts, drawn, live, done = self._attempts, self._drawn, self.live, self._done
        fresh_variables = self._variables.copy
        while True:
            try:
                context = drawn.popleft()
            except IndexError:
                if self._draw():
                    continue
                return self.flush()
            if self._streak < STREAK and not self._is_waking and self._could_start_more():
                self.wake()
            attempts.start(context)
            self._started_at = context.started
            move = fresh_variables().run(attempts.run, context)
            del live[context.claim.id]
            done.append(move)
            if monotonic() - context.started > INSTANT:
                self._streak = 0
                self.flush()
            else:
                self._streak += 1
                if len(done) >= MOST_UNSENT:
                    self.flush()
