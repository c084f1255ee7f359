"""What surrounds a job: the lifespan, middleware and context variables."""

import asyncio

import pytest

from oxcart import Retry, WorkerError
from tests.worker.reading import ended, outcomes, results

SYNC_LIFESPAN = """
    @contextlib.contextmanager
    def lifespan():
        note("entered")
        yield {"pid": os.getpid()}
        note("left")
"""
ASYNC_LIFESPAN = """
    @contextlib.asynccontextmanager
    async def lifespan(app):
        note("entered")
        yield {"pid": os.getpid(), "loop": asyncio.get_running_loop()}
        await asyncio.sleep(0.01)
        note("left")
"""
FAILING_LIFESPAN = """
    @contextlib.contextmanager
    def lifespan():
        note("entered")
        raise RuntimeError("no database")
        yield
"""
USES_LIFESPAN = """
    app = App("shop", lifespan=lifespan)

    @app.task
    def plain():
        return context().state["pid"] == os.getpid()

    async def on_its_loop():
        state, loop = context().state, asyncio.get_running_loop()
        return state["pid"] == os.getpid() and state.get("loop", loop) is loop

    shared = app.task(on_its_loop, name="shared")
    isolated = app.task(on_its_loop, name="isolated", executor="process")
"""
EXECUTORS = """
    @app.task
    def in_process():
        return body()

    @app.task(executor="thread")
    def in_thread():
        return body()

    @app.task
    async def instant():
        return body()

    @app.task
    async def awaiting():
        await asyncio.sleep(0.001)
        return body()

    TASKS = in_process, in_thread, instant, awaiting
"""


@pytest.mark.parametrize("lifespan", [SYNC_LIFESPAN, ASYNC_LIFESPAN], ids=["sync", "async"])
def test_a_lifespan_is_entered_and_left_once_in_each_runner(project, lifespan):
    shop = project.create(lifespan + USES_LIFESPAN)
    worker = project.worker("--processes", 1)
    assert all(results([task.enqueue() for task in [shop.plain, shop.shared, shop.isolated] * 3]))
    assert worker.stop() == 0
    entered, left = (sorted(n.pid for n in project.notes(event)) for event in ("entered", "left"))
    assert entered == left
    assert len(entered) == len(set(entered) - {worker.pid}) == 2


@pytest.mark.parametrize("lifespan", [SYNC_LIFESPAN, ASYNC_LIFESPAN], ids=["sync", "async"])
def test_an_embedded_worker_has_its_lifespan_for_the_block(project, lifespan):
    shop = project.create(lifespan + USES_LIFESPAN.replace(', executor="process"', ""))
    with shop.app.worker():
        assert [note.event for note in project.notes()] == ["entered"]
        assert all(results([shop.plain.enqueue(), shop.shared.enqueue()]))
    assert [note.event for note in project.notes()] == ["entered", "left"]


def test_a_failing_lifespan_stops_the_worker_and_charges_no_job(project):
    shop = project.create(FAILING_LIFESPAN + USES_LIFESPAN)
    jobs = [shop.plain.enqueue(), shop.shared.enqueue()]
    worker = project.worker("--processes", 1, ready=False)
    assert worker.wait() != 0
    assert worker.log.count("RuntimeError: no database") == 1
    assert len(project.notes("entered")) <= 2
    with pytest.raises(WorkerError, match="no database"), shop.app.worker():
        pass
    assert [(job.info().state, outcomes(job)) for job in jobs] == [("queued", [])] * 2


def test_a_lifespan_that_fails_on_leaving_is_logged(project):
    source = SYNC_LIFESPAN.replace('note("left")', 'raise RuntimeError("cannot flush")')
    project.create(source + USES_LIFESPAN)
    worker = project.worker()
    assert worker.stop() == 0
    assert "cannot flush" in worker.log


def test_middleware_wraps_each_attempt_in_order_and_sees_its_exception(project):
    shop = project.create(
        """
    @app.middleware
    def outer(ctx):
        note("before", id=ctx.id)
        try:
            yield
        except ValueError as error:
            note(f"saw {error}", id=ctx.id)
            raise
        note("after", id=ctx.id)

    @app.middleware
    def inner():
        note("inner", id=context().id)
        yield

    def body():
        note("body", id=context().id)
        if context().attempt == 1:
            raise ValueError("it")
    """
        + EXECUTORS
    )
    project.worker("--processes", 1)
    retry = Retry(attempts=2, delay=0)
    for job in [task.using(retry=retry).enqueue() for task in shop.TASKS]:
        job.result(timeout=30)
        notes = [note for note in project.notes() if note.id == job.id]
        around = ["before", "inner", "body"]
        assert [note.event for note in notes] == [*around, "saw it", *around, "after"]
        assert len({note.pid for note in notes}) == 1


def test_middleware_that_raises_fails_the_job_without_running_it(project):
    shop = project.create(
        """
    @app.middleware
    def guard():
        raise Fail("not allowed")
        yield

    def body():
        note("body")
    """
        + EXECUTORS
    )
    project.worker()
    assert [ended(task.enqueue()).error for task in shop.TASKS] == ["Fail: not allowed"] * 4
    assert project.notes() == []


def test_variables_are_propagated_and_none_leaks_into_the_next_job(project):
    shop = project.create(
        """
    from contextvars import ContextVar
    tenant, scratch = ContextVar("tenant"), ContextVar("scratch")
    app = App("shop", propagate=[tenant])

    def body():
        seen = tenant.get(None), scratch.get(None), context().id
        tenant.set("left behind"), scratch.set("left behind")
        return seen
    """
        + EXECUTORS
    )
    prepared, tenants = [], []
    for n in range(120):
        tenants.append(tenant := ("acme", n) if n % 3 else None)
        token = shop.tenant.set(tenant) if tenant else None
        prepared.append(shop.TASKS[n % 4].prepare())
        if token:
            shop.tenant.reset(token)
    jobs = shop.app.enqueue_many(prepared)
    project.worker("--processes", 1, "--threads", 2)
    assert results(jobs) == [(t, None, job.id) for t, job in zip(tenants, jobs, strict=True)]


def test_the_variables_of_the_host_do_not_reach_its_jobs(project):
    shop = project.create(
        """
    from contextvars import ContextVar
    request = ContextVar("request")

    def body():
        return request.get(None)
    """
        + EXECUTORS
    )

    async def host():
        shop.request.set("the host's")
        async with shop.app.worker():
            return [await (await task.aenqueue()).aresult(timeout=30) for task in shop.TASKS]

    assert asyncio.run(host()) == [None] * 4


@pytest.mark.parametrize("lifespan", ["None", "contextlib.AsyncExitStack"])
def test_context_variables_that_were_set_at_import_reach_every_kind_of_job(project, lifespan):
    shop = project.create(f"""
        import contextvars

        app = App("shop", lifespan={lifespan})
        region = contextvars.ContextVar("region", default="lost")
        region.set("eu")

        in_process = app.task(lambda: region.get(), name="in_process")
        in_thread = app.task(lambda: region.get(), name="in_thread", executor="thread")
    """)
    project.worker()
    assert results([shop.in_process.enqueue(), shop.in_thread.enqueue()]) == ["eu", "eu"]
