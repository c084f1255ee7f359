"""The runner for async and thread jobs."""

import asyncio
import contextlib
import contextvars
import os
import threading
import time

from oxcart.engine.definition import Executor
from oxcart.runner.attempts import Attempts
from oxcart.runner.channel import Deadlines, Reader
from oxcart.runner.loops import lifespan
from oxcart.runner.messages import Abort, Descriptors, Drop, Jobs, Order, Ready, Stop
from oxcart.runner.slots import AsyncSlots, Slots, ThreadSlots

TICK = 0.025


async def serve(attempts: Attempts, fds: Descriptors, is_hosted: bool = False) -> None:
    """A loop that `is_hosted` is a program's own, and may be blocked even when no job runs."""
    factory = attempts.engine.settings.lifespan
    async with lifespan(attempts, factory() if factory else contextlib.nullcontext()):
        variables = contextvars.copy_context()
        slots: dict[Executor, Slots] = {
            "async": AsyncSlots(
                attempts, fds.tickets["async"], variables, Deadlines(fds.deadlines)
            ),
            "thread": ThreadSlots(attempts, fds.tickets["thread"], variables),
        }
        attempts.reports.send(Ready(os.getpid()))
        try:
            await _Orders(attempts, fds.orders, slots, is_hosted).follow()
        finally:
            for kind in slots.values():
                kind.close()


class _Orders:
    """The loop takes orders as they come. A thread keeps time, and takes them if the loop does not.

    So a busy loop never has to share the GIL for an order, and a blocked one holds up neither
    thread jobs nor aborts for longer than a tick.
    """

    def __init__(
        self, attempts: Attempts, pipe: int, slots: dict[Executor, Slots], is_hosted: bool
    ) -> None:
        self._attempts = attempts
        self._slots = slots
        self._loop = asyncio.get_running_loop()
        self._pipe = pipe
        self._inbox: Reader[Order] = Reader(pipe, Order)
        self._lock = threading.Lock()
        self._has_jobs = threading.Event()
        self._stopped = asyncio.Event()
        self._is_over = False
        self._is_hosted = is_hosted

    async def follow(self) -> None:
        os.set_blocking(self._pipe, False)
        self._loop.add_reader(self._pipe, self._take)
        threading.Thread(target=self._keep_time, name="oxcart-clock", daemon=True).start()
        try:
            await self._stopped.wait()
        finally:
            with self._lock:
                self._is_over = True
            self._has_jobs.set()
            self._loop.remove_reader(self._pipe)

    def _keep_time(self) -> None:
        while not self._is_over:
            self._has_jobs.clear()
            if any(kind.is_busy() for kind in self._slots.values()):
                time.sleep(TICK)
            else:
                self._has_jobs.wait(TICK if self._is_hosted else 10 * TICK)
            self._take()
            for kind in self._slots.values():
                kind.tick(time.monotonic())

    def _take(self) -> None:
        with self._lock, contextlib.suppress(BlockingIOError):
            while not self._is_over:
                orders = self._inbox.receive()
                for order in [Stop()] if orders is None else orders:
                    self._obey(order)

    def _obey(self, order: Order) -> None:
        match order:
            case Jobs():
                self._attempts.follow(order)
                self._slots[order.executor].offer(order)
                self._has_jobs.set()
            case Drop():
                self._slots[order.executor].drop()
            case Abort():
                for kind in self._slots.values():
                    kind.abort(order)
            case Stop():
                self._is_over = True
                with contextlib.suppress(RuntimeError):  # The host may have closed its loop.
                    self._loop.call_soon_threadsafe(self._stopped.set)
