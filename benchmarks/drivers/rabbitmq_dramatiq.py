"""dramatiq on RabbitMQ: one thread, a prefetch of 1,000, no middleware and no results."""

import sys

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker

from benchmarks.drivers.base import PAYLOAD, handler
from benchmarks.drivers.rabbitmq_base import QUEUE, URL, RabbitDriver

COMMAND = "-m dramatiq benchmarks.drivers.rabbitmq_dramatiq --processes 1 --threads 1"

broker = RabbitmqBroker(url=URL, middleware=[])
dramatiq.set_broker(broker)
actor = dramatiq.actor(handler(), actor_name="work", queue_name=QUEUE)


class Dramatiq(RabbitDriver):
    async def add(self) -> None:
        actor.send(PAYLOAD)

    async def worker_command(self, processes: int | None) -> list[str]:
        return ["env", "dramatiq_queue_prefetch=1000", sys.executable, *COMMAND.split()]


if __name__ == "__main__":
    Dramatiq([actor]).main()
