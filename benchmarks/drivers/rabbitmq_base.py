"""What the RabbitMQ drivers share: a queue of persistent messages, and how to see its depth."""

from functools import cached_property
from typing import Any

import pika

from benchmarks.drivers.base import WORKLOAD, Driver

URL, QUEUE = WORKLOAD.broker, WORKLOAD.broker_queue


class RabbitDriver(Driver):
    async def queued(self) -> int:
        """This leaves out unacknowledged messages, so nobody's last acknowledgements are timed."""
        return int(self._channel.queue_declare(QUEUE, passive=True).method.message_count)

    @cached_property
    def _channel(self) -> Any:
        return pika.BlockingConnection(pika.URLParameters(URL)).channel()
