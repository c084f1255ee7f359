"""Oxcart on RabbitMQ. The drain ends when the store has recorded the last job."""

from benchmarks.drivers import rabbitmq_oxcart_app
from benchmarks.drivers.oxcart import Oxcart


class OxcartOnRabbit(Oxcart):
    app_module = rabbitmq_oxcart_app.__name__


if __name__ == "__main__":
    OxcartOnRabbit().main()
