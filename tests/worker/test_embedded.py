"""The worker inside a program."""

import asyncio
import gc
import multiprocessing
import os
import threading
from contextlib import closing

import psutil
import pytest

import oxcart
from oxcart import App, ConfigurationError, UsageError, WorkerError
from oxcart.worker import Worker
from tests.support import eventually
from tests.worker.reading import outcomes, results


@pytest.fixture
def app():
    with closing(App("shop", "memory://")) as app:
        yield app


def test_closures_run_in_this_process(url):
    seen = []
    with closing(App("shop", url)) as app:

        @app.task
        def plain(n):
            seen.append((n, os.getpid()))

        @app.task
        async def coroutine(n):
            seen.append((n, os.getpid()))

        with app.worker():
            results([plain.enqueue(1), coroutine.enqueue(2)])
        assert sorted(seen) == [(1, os.getpid()), (2, os.getpid())]
        assert app.stats().workers == []


def test_async_jobs_run_on_the_loop_of_the_host(app):
    loops = []

    @app.task
    async def on_loop():
        loops.append(asyncio.get_running_loop())

    @app.task
    def blocking():
        return threading.get_ident()

    async def main():
        async with app.worker():
            await (await on_loop.aenqueue()).aresult(timeout=30)
            assert await (await blocking.aenqueue()).aresult(timeout=30) != threading.get_ident()
        assert loops == [asyncio.get_running_loop()]
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())


def test_a_task_may_be_declared_while_the_worker_runs(app):
    with app.worker():

        @app.task
        def late():
            return "ran"

        assert late.enqueue().result(timeout=30) == "ran"


def test_a_burst_block_ends_when_the_work_does(app):
    @app.task
    def work(): ...

    app.enqueue_many(work.prepare() for _ in range(100))
    with app.worker(burst=True):
        pass
    assert app.stats().jobs["completed"] == 100


def test_cancelling_the_host_hands_back_its_jobs(app):
    async def main():
        started = asyncio.Event()

        @app.task
        async def endless():
            started.set()
            await asyncio.Event().wait()

        async def host():
            async with app.worker(grace=0):
                await asyncio.Event().wait()

        job, hosting = await endless.aenqueue(), asyncio.create_task(host())
        await started.wait()
        hosting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await hosting
        return job

    job = asyncio.run(main())
    assert (job.info().state, outcomes(job)) == ("queued", ["stopped"])


@pytest.mark.parametrize("slow_step", ["before the supervisor", "after jobs have started"])
def test_a_host_that_is_cancelled_while_starting_leaves_no_worker(app, monkeypatch, slow_step):
    is_slow, may_go_on, start = threading.Event(), threading.Event(), Worker._start

    def slow_start(worker, loop):
        if slow_step == "after jobs have started":
            start(worker, loop)
            eventually(lambda: started)
        is_slow.set()
        may_go_on.wait(30)
        if slow_step == "before the supervisor":
            start(worker, loop)

    @app.task
    async def endless():
        started.append(True)
        await asyncio.Event().wait()

    async def main():
        starting = asyncio.create_task(app.worker().astart())
        await asyncio.to_thread(is_slow.wait, 30)
        starting.cancel()
        await asyncio.sleep(0)
        may_go_on.set()
        with pytest.raises(asyncio.CancelledError):
            await starting

    monkeypatch.setattr(Worker, "_start", slow_start)
    job, started = endless.enqueue(), []
    asyncio.run(main())
    assert (job.info().state, outcomes(job)) == ("queued", ["stopped"] * len(started))
    assert app.stats().workers == []


def test_a_thread_that_outlasts_the_block_keeps_its_job_until_it_stops(app, caplog):
    started, release = threading.Event(), threading.Event()

    @app.task
    def deaf():
        started.set()
        release.wait(60)

    with app.worker(grace=0):
        job = deaf.enqueue()
        assert started.wait(30)
    assert "have not stopped" in caplog.text
    assert job.info().state == "running"
    release.set()
    eventually(lambda: job.info().state == "queued" and not app.stats().workers)


def test_processes_and_the_process_executor_use_children(project):
    shop = project.create("""
        @app.task
        def plain():
            return os.getpid()

        @app.task(executor="process")
        def isolated():
            return os.getpid()
    """)
    with shop.app.worker():
        plain, isolated = results([shop.plain.enqueue(), shop.isolated.enqueue()])
    assert plain == os.getpid() != isolated
    with shop.app.worker(processes=1):
        assert shop.plain.enqueue().result(timeout=30) not in (plain, isolated)


@pytest.mark.parametrize("private_url", ["memory://", "sqlite:///:memory:"])
def test_children_reach_a_memory_store(project, private_url):
    source = """
        @app.task
        def count_down(n):
            context().progress(0.5, "half")
            child = count_down.enqueue(n - 1).id if n else None
            return context().step("saved", lambda: (os.getpid(), child))
    """
    shop = project.create(source, private_url)
    with shop.app.worker(processes=2):
        pid, child = shop.count_down.enqueue(5).result(timeout=30)
        shop.app.join(timeout=30)
    assert pid != os.getpid()
    assert shop.app.job(child).info().args == {"n": 4}
    assert shop.app.stats().jobs["completed"] == 6


def test_a_closure_cannot_go_to_a_child_and_is_told_so(project):
    shop = project.create("")

    @shop.app.task(name="closure")
    def closure(): ...

    job = closure.enqueue()
    with pytest.raises(WorkerError, match="top level"), shop.app.worker(processes=1):
        pass
    assert (job.info().state, outcomes(job)) == ("queued", [])


def test_a_fork_of_the_host_does_not_hold_up_the_worker(project):
    project.create("""
        import multiprocessing

        @app.task
        def work(): ...

        def main():
            with app.worker():
                work.enqueue().result(timeout=30)
                fork = multiprocessing.get_context("fork").Process(target=hold, daemon=True)
                fork.start()
                note("leaving")
            note("left")
    """)
    assert project.python("-c", "import shop; shop.main()").wait() == 0
    leaving, left = project.notes()
    # A worker gives a runner 6 s to end, and the fork has a copy of the pipe that shows the end.
    assert left.at - leaving.at < 5


def test_a_worker_runs_once(app):
    with app.worker() as worker:
        pass
    with pytest.raises(UsageError, match="only once"):
        worker.start()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thread": 2}, "threads"),
        ({"threads": 0}, "threads"),
        ({"processes": "3:2"}, "fewest processes"),
        ({"processes": "many"}, "MIN:MAX"),
        ({"lease": 0.1}, "at least 1 second"),
        ({"max_memory": "lots"}, "512M"),
        ({"queues": []}, "leave it out"),
        ({"only": "cron"}, "schedules"),
    ],
)
def test_a_bad_option_is_refused_where_it_is_given(app, options, message):
    with pytest.raises(ConfigurationError, match=message):
        app.worker(**options)


def test_waiting_for_a_job_inside_a_job_is_refused(app):
    @app.task
    def impatient():
        impatient.using(delay=3600).enqueue().result()

    with app.worker(), pytest.raises(oxcart.JobFailed, match="depends_on"):
        impatient.enqueue().result(timeout=30)


def test_many_workers_leave_no_descriptor_thread_or_process_behind(project, url):
    source = """
        @app.task
        def plain(): ...

        @app.task
        async def coroutine(): ...
    """
    shop, this = project.create(source, url), psutil.Process()

    def work(**options):
        with shop.app.worker(**options):
            results([shop.plain.enqueue(), shop.coroutine.enqueue()])

    def census():
        gc.collect()
        runners = [child for child in this.children() if "keeper" in " ".join(child.cmdline())]
        return this.num_fds(), threading.active_count(), len(runners)

    work(processes=1)
    shop.app.close()
    before = census()
    for options in [{}] * 8 + [{"processes": 1}] * 2:
        work(**options)
    shop.app.close()
    eventually(lambda: all(map(int.__le__, census(), before)), timeout=10, every=0.1)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_of_a_job_can_report_its_progress(app):
    @app.task
    def forking():
        report = oxcart.context().progress
        child = multiprocessing.get_context("fork").Process(target=report, args=[0.5, "half"])
        child.start()
        child.join()

    with app.worker():
        job = forking.enqueue()
        job.result(30)
    assert job.info().progress == (0.5, "half")


def test_the_task_factory_of_the_host_is_left_out_of_starting_jobs(app):
    """An eager one would nest each job's start inside that of the last."""
    made = []

    def factory(loop, coroutine, **options):
        made.append(coroutine.__name__)
        return asyncio.Task(coroutine, loop=loop, **options)

    @app.task
    async def nap():
        await asyncio.sleep(0)

    async def host():
        async with app.worker():
            asyncio.get_running_loop().set_task_factory(factory)
            await nap.aenqueue()
            await app.ajoin(30)
            assert made == []

    asyncio.run(host())
