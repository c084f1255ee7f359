"""The runner for process jobs: one at a time, on the main thread, where a signal can stop it."""

from __future__ import annotations

import contextlib
import contextvars
import math
import os
import select
import signal
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING, Any

from oxcart import posix
from oxcart.errors import Cancelled
from oxcart.jobcontext import Context
from oxcart.model import Claim, Move
from oxcart.policy.outcomes import AbortReason
from oxcart.runner.attempts import Attempts
from oxcart.runner.channel import Deadlines, Reader, draw_tickets
from oxcart.runner.messages import (
    Abort,
    Aborted,
    Descriptors,
    Drop,
    Dropped,
    Finished,
    Jobs,
    Order,
    Ready,
    Stop,
)

if TYPE_CHECKING:
    import asyncio


class SoloRunner:
    def __init__(self, attempts: Attempts, fds: Descriptors) -> None:
        self._attempts = attempts
        self._inbox: Reader[Order] = Reader(fds.orders, Order)
        self._tickets = fds.tickets["process"]
        self._cells = Deadlines(fds.deadlines).cells
        self._orders: deque[Order] = deque()
        self._pending: deque[Claim] = deque()
        self._current: Context | None = None
        self._is_reading = False
        self._is_over_memory = False
        self._variables = contextvars.Context()

    def serve(self) -> None:
        signal.signal(posix.INTERRUPT, self._interrupted)
        with self._lifespan():
            self._attempts.reports.send(Ready(os.getpid()))
            while self._obey() and self._run_pending():
                pass

    def _obey(self) -> bool:
        """Wait for orders and carry them out. Says whether to go on."""
        while not self._orders:
            self._read_orders()
        while self._orders:
            match order := self._orders.popleft():
                case Jobs():
                    self._attempts.follow(order)
                    self._pending.extend(order.claims)
                case Drop():
                    self._pending.clear()
                    self._attempts.reports.send(Dropped("process"))
                case Stop():
                    return False
        return True

    def _read_orders(self) -> None:
        orders = self._inbox.receive()
        self._orders.extend([Stop()] if orders is None else orders)

    def _run_pending(self) -> bool:
        attempts, pending, cells = self._attempts, self._pending, self._cells
        while pending and not self._is_over_memory and draw_tickets(self._tickets, 1):
            context = self._current = attempts.context_for(pending.popleft())
            cells[Deadlines.EXECUTING + 1] = context.claim.seq
            cells[Deadlines.EXECUTING] = attempts.start(context)
            if context.definition.is_async:
                move = self._run_async(context)
            else:
                move = self._variables.copy().run(attempts.run, context)
            self._current = None
            if context.abort_reason:
                # An interrupted job may leave processes or half-made state behind. Exiting has
                # the keeper clear them all away before the job can run again.
                attempts.reports.send(Aborted(move))
                return False
            cells[Deadlines.EXECUTING] = math.inf
            self._is_over_memory = attempts.report_if_over_memory()
            attempts.reports.send(Finished("process", [move]))
        return True

    def _interrupted(self, signal_number: int, frame: object) -> None:
        context = self._current
        if context is None or self._is_reading:
            return
        self._is_reading = True
        try:
            reason = self._abort_ordered(context)
        finally:
            self._is_reading = False
        reason = reason or ("timeout" if monotonic() >= context.deadline else None)
        is_news = reason is not None and context.abort(reason)
        if is_news and context.in_handler and not context.definition.is_async:
            raise Cancelled(reason)

    def _abort_ordered(self, context: Context) -> AbortReason | None:
        poller = select.poll()
        poller.register(self._inbox.pipe, select.POLLIN)
        while poller.poll(0) and Stop() not in self._orders:
            self._read_orders()
        aborts = (order for order in self._orders if isinstance(order, Abort))
        return next((order.reason for order in aborts if context.id in order.ids), None)

    # Only async tasks and lifespans need a loop, and importing asyncio would slow every start.

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        from oxcart.runner.loops import new_loop

        return new_loop()

    def _run_async(self, context: Context) -> Move:
        from oxcart.runner.loops import run_to_end

        loop, moves = self._loop, list[Move]()

        async def attempt() -> None:
            context.on_abort(lambda: loop.call_soon_threadsafe(task.cancel))
            await self._attempts.arun(context, moves.append)

        task = loop.create_task(attempt(), context=self._variables.copy())
        run_to_end(loop, task)
        return moves[0]

    @contextlib.contextmanager
    def _lifespan(self) -> Iterator[None]:
        factory = self._attempts.engine.settings.lifespan
        manager = factory() if factory else contextlib.nullcontext()
        if hasattr(manager, "__enter__") and (not factory or not hasattr(manager, "__aenter__")):
            with manager as self._attempts.state:
                self._variables = contextvars.copy_context()
                yield
        else:
            yield from self._async_lifespan(manager)

    def _async_lifespan(self, manager: Any) -> Iterator[None]:
        from oxcart.runner.loops import lifespan, run_to_end

        entered, over = self._loop.create_future(), self._loop.create_future()

        # One task enters and leaves it, as task groups and cancel scopes require.
        async def hold() -> None:
            async with lifespan(self._attempts, manager):
                entered.set_result(contextvars.copy_context())
                await over

        holding = self._loop.create_task(hold())
        holding.add_done_callback(lambda _: None if entered.done() else entered.set_result(None))
        self._variables = run_to_end(self._loop, entered)
        if holding.done():
            holding.result()
        try:
            yield
        finally:
            over.set_result(None)
            run_to_end(self._loop, holding)
