"""celery on RabbitMQ: the solo pool, late acknowledgements, a prefetch of 128, and no results."""

import os

from celery import Celery

from benchmarks.drivers.base import PAYLOAD, handler
from benchmarks.drivers.rabbitmq_base import QUEUE, URL, RabbitDriver

OPTIONS = "--pool solo --concurrency 1 --without-gossip --without-mingle --without-heartbeat"

app = Celery("bench", broker=URL)
app.conf.update(
    task_acks_late=True,
    task_default_queue=QUEUE,
    task_ignore_result=True,
    worker_prefetch_multiplier=128,
    worker_enable_remote_control=False,
)


class CeleryDriver(RabbitDriver):
    async def add(self) -> None:
        next(self.tasks).delay(PAYLOAD)

    def work(self) -> None:
        app.worker_main(["worker", "--hostname", f"w{os.getpid()}", *OPTIONS.split()])


if __name__ == "__main__":
    CeleryDriver([app.task(handler(), name="work")]).main()
