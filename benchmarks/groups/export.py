"""`oxcart export` and `oxcart import`: their rates, and that their memory does not grow."""

import time
from collections.abc import Iterator
from contextlib import suppress

import psutil

from benchmarks.arena import Arena
from benchmarks.bench import Bench
from benchmarks.contestants import OXCART_COMMAND
from benchmarks.groups import SHARED, scenario
from benchmarks.groups.million import MILLION
from benchmarks.processes import Program
from benchmarks.results import Figure, Row, Sample, Target

FEW = 50_000
FLAT = Target(goal=0.8)
LOOK_EVERY = 0.02


@scenario(SHARED)
def round_trip(bench: Bench, store: str) -> Iterator[Row]:
    """Queued jobs go to a file, and from there into another namespace of the same store."""
    few, many = bench.sized(FEW), bench.sized(MILLION)
    small, large = _copy(bench, store, few), _copy(bench, store, many)
    for command, sample in large.items():
        peak, base = _peak(sample), _peak(small[command])
        yield Row(f"{command} of {many:,}", "jobs/s", [Figure.of([sample])])
        figures = [peak, base.as_baseline(f"{few:,} jobs")]
        yield Row(f"peak RSS in {command} of {many:,}", "MB", figures, FLAT)


def _peak(sample: Sample) -> Figure:
    return Figure.of([Sample(Figure.of([sample]).notes["peak MB"])])


def _copy(bench: Bench, store: str, jobs: int) -> dict[str, Sample]:
    with bench.arena(store, bench.workload()) as arena:
        arena.call("fill", jobs=jobs)
        return {
            "export": _time(arena, jobs, "export"),
            "import": _time(arena, jobs, "import", "--environment", "copy", "--yes"),
        }


def _time(arena: Arena, jobs: int, *words: str) -> Sample:
    """The rate counts the command's start."""
    began, peak, log = time.monotonic(), 0.0, arena.folder / f"{words[0]}.log"
    command = [OXCART_COMMAND, *words, "jobs.jsonl", "--project", "bench"]
    program = Program(command, {"OXCART_URL": arena.store.url}, log)
    arena.callback(program.kill)
    while program.process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, program.peak_megabytes())
        time.sleep(LOOK_EVERY)
    if program.process.returncode or f"{jobs:,} jobs" not in log.read_text():
        raise program.failure(f"The {words[0]} did not copy {jobs:,} jobs")
    return Sample(jobs / (time.monotonic() - began), {"peak MB": peak})
