"""The slots for async jobs, which share one loop.

One asyncio task, the pump, starts job after job. When a job awaits, that task stays with it and a
new pump takes over. So a job that never awaits costs no task of its own.
"""

import asyncio
import contextvars
import math
import threading
import types
from collections.abc import Generator
from time import monotonic, thread_time
from typing import Any

from oxcart.jobcontext import Context
from oxcart.runner.attempts import Attempts
from oxcart.runner.channel import Deadlines
from oxcart.runner.slots import Slots

BREATH = 0.001
"""For how long jobs that never await may keep the loop from its other work."""
MANY_IN_A_BREATH = 50
GATHER = 0.002
"""How long an outcome may wait for others to share its report. A busy loop repeats the wait."""
MOST_GATHERS = 5

_OVER = object()
_Steps = Generator[Any, Any, None]


class AsyncSlots(Slots):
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
        self._replacements_due = 0

    def wake(self) -> None:
        self._replacements_due = 0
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
            # The loop's own factory may be an eager one, which would nest each pump in the last.
            task = asyncio.Task(self._pump(), loop=self._loop)
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _pump(self) -> None:
        attempts, drawn, cells, live = self._attempts, self._drawn, self._cells, self.live
        fresh_variables, finish = self._variables.copy, self._done.append
        task, breathe_at = asyncio.current_task(), monotonic() + BREATH
        assert task is not None
        unsent_before = len(self._done)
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
        # Instant jobs cost less to run than to report, so while plenty are left they share larger
        # reports. The price is that a crash reruns a few more milliseconds of them.
        were_instant = len(self._done) - unsent_before >= MANY_IN_A_BREATH
        if not were_instant or len(self._done) >= len(self.pending) / 2:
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
        if not self.live or len(self._done) >= len(self.live) + self._replacements_due:
            self._replacements_due += len(self._done)
            self.flush()
        elif not self._will_flush:
            self._will_flush = True
            self._gather(MOST_GATHERS)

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
