"""How fast one worker empties a RabbitMQ queue. Oxcart also records each job in its store."""

# The tests' servers have no annotations.
# mypy: allow-untyped-calls

import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.contestants import OXCART, Contestant, python_driver
from benchmarks.groups import scenario
from benchmarks.results import Row, Sample, Target
from tests.support.rabbitmq import RabbitServer

OURS = Contestant("oxcart", python_driver("rabbitmq_oxcart", sys.executable), {"sqlite": 30_000})
RIVALS = (
    Contestant("dramatiq", python_driver("rabbitmq_dramatiq"), {"sqlite": 30_000}),
    Contestant("celery", python_driver("rabbitmq_celery"), {"sqlite": 10_000}),
)


@scenario(["sqlite"])
def drain(bench: Bench, store: str) -> Iterator[Row]:
    def run(contestant: Contestant, workers: int) -> Sample:
        contestant = OURS if contestant is OXCART else contestant
        queue = f"bench{uuid.uuid4().hex}"
        workload = bench.workload(tasks=1, broker=server.url, broker_queue=queue)
        jobs = bench.sized(contestant.jobs[store])
        return bench.drain(store, workload, jobs, contestant, workers)

    with (
        tempfile.TemporaryDirectory(prefix="oxcart-rabbitmq-") as folder,
        RabbitServer(Path(folder)) as server,
    ):
        with server.channel() as channel:
            version = channel.connection._impl.server_properties["version"]
        bench.servers.versions["RabbitMQ"] = f"{version} (a durable classic queue)"
        figures = bench.contest(("rabbitmq", store), run, bench.peers(store, RIVALS), (1, 2))
    yield Row("drain, RabbitMQ", "jobs/s", figures, Target(goal=2))
