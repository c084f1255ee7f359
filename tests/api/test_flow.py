"""What a limit counts, and when its jobs are claimed. For several workers, see tests/flow."""

import asyncio

from oxcart import Breaker, Limit, events
from tests.api.fixtures import WAIT, declare_echo, states
from tests.support import eventually
from tests.worker.reading import outcomes, results


def test_a_key_may_be_several_arguments_with_their_defaults(any_app, latch):
    @any_app.task(limit=Limit(concurrency=1, key=("customer", "region")))
    def sync(customer, region="eu", holds=False):
        if holds:
            latch.hold()

    with any_app.worker():
        sync.enqueue("ann", holds=True)
        latch.wait_until_reached()
        same = sync.enqueue(region="eu", customer="ann")
        results([sync.enqueue("ann", "us"), sync.enqueue("bob"), sync.enqueue("anne", "u")])
        assert """limit of 1 for key '["ann","eu"]'""" in same.info().blocked_by
        latch.open()
        same.result(WAIT)


def test_a_limited_job_waits_in_the_store_for_a_free_slot(any_app, latch):
    hog, limited = any_app.task(latch.hold), declare_echo(any_app, limit=Limit(rate="1/h"))
    with any_app.worker(threads=1, lease=2):
        hog.enqueue()
        latch.wait_until_reached()
        job = limited.enqueue()
        eventually(lambda: job.info().blocked_by == "every worker that could run it is busy")
        latch.open()
        # An earlier claim would have spent the hour's only start.
        job.result(WAIT)


def test_a_limited_job_waits_in_the_store_for_a_warm_runner(project):
    shop = project.create("""
        @contextlib.contextmanager
        def lifespan():
            note("warming")
            hold()
            yield

        app = App("shop", lifespan=lifespan)

        @app.task(limit=Limit(rate="1/h"))
        def limited(): ...
    """)
    project.worker("--processes", "0:1")
    job = shop.limited.enqueue()
    project.await_notes("warming")
    assert states(job) == ["queued"]
    project.release()
    job.result(WAIT)


def test_timeouts_open_a_breaker(app):
    @app.task(breaker=Breaker(threshold=2, open_for=3600), timeout=0.01)
    async def hang():
        await asyncio.sleep(WAIT)

    opened, jobs = [], [hang.enqueue() for _ in range(2)]
    app.on(events.BreakerOpened, opened.append)
    with app.worker():
        eventually(lambda: opened)
    assert [outcomes(job) for job in jobs] == [["timed_out"]] * 2
