"""The runner of a harness: one attempt at a time, in the test's own process."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, cast

from msgspec.structs import replace

from oxcart import events
from oxcart.engine.controls import Controls
from oxcart.engine.core import Engine
from oxcart.jobcontext import Context
from oxcart.model import Claim, Move
from oxcart.runner.attempts import Attempts
from oxcart.runner.channel import BlockingWriter
from oxcart.runner.loops import lifespan
from oxcart.runner.messages import Jobs, Progressed, Report
from oxcart.testing.store import StillOffset
from oxcart.worker.unsettled import Unsettled

RunOnLoop = Callable[[Coroutine[Any, Any, Any]], Any]


class _TellingAttempts(Attempts):
    error: BaseException | None = None
    """What the latest attempt raised, for the test's traceback."""

    def _raised(self, context: Context, error: BaseException, retryable: bool = True) -> Move:
        self.error = error
        return super()._raised(context, error, retryable)


class InlineRunner:
    """Runs plain handlers on the calling thread, and async ones through `run_on_loop`."""

    def __init__(self, engine: Engine, worker: str, run_on_loop: RunOnLoop) -> None:
        self._engine = engine
        self._worker = worker
        self._run_on_loop = run_on_loop
        self._attempts = _TellingAttempts(engine, cast(BlockingWriter, self), None)
        self._variables = contextvars.Context()
        self._current: Context | None = None

    @contextlib.contextmanager
    def alive(self, factory: Callable[[], Any] | None) -> Iterator[None]:
        """Be inside a lifespan. One asyncio task enters and leaves it, as anyio demands."""
        stop = asyncio.Event()
        living = self._run_on_loop(self._begin_life(factory or contextlib.nullcontext, stop))

        async def end_life() -> None:
            stop.set()
            await living

        try:
            yield
        finally:
            self._run_on_loop(end_life())

    def run(self, claim: Claim) -> tuple[Move, BaseException | None]:
        attempts, now = self._attempts, StillOffset(self._engine.store.now())
        attempts.follow(Jobs("thread", [claim], 1, self._worker, now, False))
        attempts.error, context = None, attempts.context_for(claim)
        retry = replace(context.definition.retry_for(context.terms), jitter=False)
        context.terms = replace(context.terms, retry=retry)
        self._engine.bus.emit(events.JobStarted(claim.id, claim.task, claim.queue, context.attempt))
        with self._watching(context):
            if context.definition.is_async:
                move: Move = self._run_on_loop(self._arun(context))
            else:
                move = self._variables.copy().run(attempts.run, context)
        return move, attempts.error

    def obey_cancels(self) -> None:
        context = self._current
        if context and Controls.read(self._engine.store).is_cancelled(
            context.id, context.claim.seq
        ):
            context.abort("cancel")

    def send(self, report: Report) -> None:
        """Stands in for the pipe to the supervisor. Progress can be read as soon as it is given."""
        if isinstance(report, Progressed):
            unsettled = Unsettled()
            unsettled.note_progress(report.id, report.fraction, report.message)
            self._engine.store.note(self._worker, list(unsettled.progress.values()))

    async def _begin_life(
        self, factory: Callable[[], Any], stop: asyncio.Event
    ) -> asyncio.Task[None]:
        entered = asyncio.get_running_loop().create_future()

        async def live() -> None:
            async with lifespan(self._attempts, factory()):
                self._variables = contextvars.copy_context()
                entered.set_result(None)
                await stop.wait()

        # As in a real worker, jobs see none of their producer's variables but those propagated.
        living = asyncio.create_task(live(), context=contextvars.Context())
        await asyncio.wait([entered, living], return_when=asyncio.FIRST_COMPLETED)
        if living.done():
            living.result()
        return living

    async def _arun(self, context: Context) -> Move:
        moves: list[Move] = []
        loop = asyncio.get_running_loop()

        async def attempt() -> None:
            context.on_abort(lambda: loop.call_soon_threadsafe(task.cancel))
            await self._attempts.arun(context, moves.append)

        task = loop.create_task(attempt(), context=self._variables.copy())
        await task
        return moves[0]

    @contextlib.contextmanager
    def _watching(self, context: Context) -> Iterator[None]:
        """A handler takes real time, so its timeout is on the real clock."""
        self._attempts.start(context)
        timeout = context.definition.timeout_for(context.terms)
        timer = threading.Timer(timeout or 0, context.abort, ["timeout"])
        if timeout:
            timer.start()
        self._current = context
        try:
            yield
        finally:
            self._current = None
            timer.cancel()
