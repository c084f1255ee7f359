"""The app that `oxcart worker` runs on RabbitMQ, on its default settings."""

from benchmarks.drivers.oxcart_app import WORKLOAD, app, tasks
from oxcart.brokers.rabbitmq import RabbitMQDriver

app.broker(RabbitMQDriver(WORKLOAD.broker), {WORKLOAD.broker_queue: tasks[0]})
