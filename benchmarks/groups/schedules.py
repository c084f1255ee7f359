"""How punctual an interval is, and what many schedules cost a worker that has nothing to do."""

import statistics
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.contestants import OXCART_COMMAND
from benchmarks.groups import SHARED, scenario
from benchmarks.processes import Program, wait_until
from benchmarks.results import Figure, Row, Sample, Target
from oxcart import App

INTERVAL = 0.1
TICKS = 600
SCHEDULES = 10_000
SETTLE = 1.0
WATCH = 4.0


@scenario(SHARED)
def interval(bench: Bench, store: str) -> Iterator[Row]:
    """From each tick to the first line of its handler, in a runner process, for a minute."""
    with (
        bench.empty_store(store) as (empty, folder),
        _worker(empty.url, folder, "ticks", BENCH_INTERVAL=str(INTERVAL)) as worker,
    ):
        time.sleep((bench.scaled(TICKS) + 5) * INTERVAL)
        worker.stop()
        # The first tick may have waited for the runner to start.
        lines = (folder / "ticks").read_text().splitlines()[1:]
    ticks, starts = zip(*(map(float, line.split()) for line in lines), strict=True)
    numbers = [round((tick - ticks[0]) / INTERVAL) for tick in ticks]
    # Against a grid of the benchmark's own, so that ticks that wander count as late.
    late = [1000 * (at - ticks[0] - n * INTERVAL) for n, at in zip(numbers, starts, strict=True)]
    notes = {
        "p99": sorted(late)[int(0.99 * len(late))],
        "ticks": len(late),
        "skipped": numbers[-1] + 1 - len(late),
    }
    lateness = Sample(statistics.median(late), notes)
    yield Row("100 ms interval, lateness, p50", "ms", [Figure.of([lateness])], Target(under=5))
    part = max(len(late) // 6, 1)
    drift = Sample(abs(statistics.median(late[-part:]) - statistics.median(late[:part])))
    yield Row("100 ms interval, drift", "ms", [Figure.of([drift])], Target(under=1))


@scenario(SHARED)
def many(bench: Bench, store: str) -> Iterator[Row]:
    """A worker that has run one job, with all its descendants. No tick falls due meanwhile."""
    count, hour = bench.scaled(SCHEDULES), (datetime.now(UTC).hour + 12) % 24
    with bench.empty_store(store) as (empty, folder), closing(App("bench", empty.url)) as app:
        report = app.task(lambda tenant: None, name="report")
        began = time.monotonic()
        for tenant in range(count):
            rule = f"{tenant % 60} {hour} * * {tenant % 7}"
            app.schedules.add(f"tenant-{tenant}", report.prepare(tenant), cron=rule)
        added = Sample(count / (time.monotonic() - began))
        report.enqueue(0)
        with _worker(empty.url, folder, "ran") as worker:
            time.sleep(SETTLE)
            began, used = time.monotonic(), worker.cpu_seconds()
            time.sleep(WATCH * bench.conditions.scale)
            cpu = Sample(100 * (worker.cpu_seconds() - used) / (time.monotonic() - began))
    title = f"idle worker with {count:,} schedules, CPU"
    yield Row(title, "% of a core", [Figure.of([cpu])], Target(under=2))
    yield Row("adding schedules", "schedules/s", [Figure.of([added])])


@contextmanager
def _worker(url: str, folder: Path, sign: str, **variables: str) -> Iterator[Program]:
    """A worker, once a handler has made the file named `sign`."""
    command = [OXCART_COMMAND, "worker", "benchmarks.drivers.schedules_app:app"]
    worker = Program(command, {"BENCH_STORE": url, **variables}, folder / "worker.log")
    try:
        wait_until((folder / sign).exists, 0.01, [worker], "the first job")
        yield worker
    finally:
        worker.kill()
