"""The make-believe shop that `oxcart demo --dashboard` keeps busy. Its tasks sleep, or fail."""

import asyncio
import math
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import Any

import oxcart
from oxcart import App, Breaker, Fail, Limit, Prepared, Retry
from oxcart.telemetry.address import LOOPBACK
from oxcart.webhooks import Endpoint, Webhook, new_secret

ORDERS_A_SECOND = 9

# The command swaps in a store in its temporary folder.
app = App("shop", "memory://", environment="demo", retention=3600)
app.queue("email", limit=Limit(concurrency=3))

partners: list[Webhook] = []
_order_numbers = count(1000)


async def _work(usual: float) -> None:
    await asyncio.sleep(usual * random.lognormvariate(0, 0.4))


@app.task(name="payments.charge", queue="payments", retry=Retry(attempts=2, delay=2))
async def charge(order: int, cents: int, card_token: str) -> dict[str, Any]:
    await _work(0.12)
    if random.random() < 0.01:
        raise Fail(f"The card for order {order} was declined", details={"code": "do_not_honour"})
    if random.random() < 0.06:
        raise ConnectionError("The payment gateway closed the connection")
    return {"charged": cents}


@app.task(name="stock.reserve")
async def reserve(order: int) -> None:
    await _work(0.04)


@app.task(name="orders.ship")
async def ship(order: int) -> None:
    await _work(0.08)
    for webhook in partners if order % 4 == 0 else ():
        await webhook.afire("order.shipped", {"order": order})


@app.task(name="mail.receipt", queue="email")
async def receipt(order: int, to: str) -> None:
    await _work(0.25)


@app.every(1, name="orders.arrive")
async def arrive() -> None:
    """Orders come in waves, which the email queue's limit cannot quite keep up with."""
    wave = 1 + 0.55 * math.sin(time.time() / 14) + 0.2 * math.sin(time.time() / 5)
    orders = round(ORDERS_A_SECOND * wave * random.uniform(0.9, 1.1))
    await app.aenqueue_many(job for _ in range(orders) for job in _order(next(_order_numbers)))


@app.every(
    5,
    name="stock.sync",
    retry=Retry(attempts=3, delay=1),
    breaker=Breaker(threshold=3, window=30, open_for=20),
)
async def sync() -> None:
    await _work(0.1)
    if time.time() % 120 < 80:
        raise TimeoutError("The supplier did not answer within 10 s")


@app.task(name="reports.chapter", queue="reports")
async def chapter(number: int) -> None:
    for page in range(1, 21):
        await _work(0.2)
        oxcart.context().progress(page / 20, f"Page {page} of 20")


@app.task(name="reports.bind", queue="reports")
async def bind() -> int:
    return len(await asyncio.to_thread(oxcart.context().parents))


@app.cron("*/30 * * * * *", name="reports.sales", queue="reports")
def report() -> None:
    with app.batch(then=bind.prepare()) as batch:
        for number in range(1, 10):
            batch.add(chapter.using(delay=number).prepare(number))


def _order(order: int) -> list[Prepared[Any]]:
    paid = charge.prepare(order, random.randrange(500, 20_000), f"tok_{random.getrandbits(48):x}")
    reserved = reserve.prepare(order)
    shipped = ship.using(depends_on=[paid, reserved]).prepare(order)
    mailed = receipt.using(depends_on=[shipped]).prepare(order, f"customer{order}@example.com")
    return [paid, reserved, shipped, mailed]


def add_partner(url: str) -> None:
    endpoint = Endpoint(url, secret=new_secret(), allow_private=True, id="warehouse")
    partners.append(app.webhook("partners", endpoints=[endpoint], retry=Retry(attempts=3, delay=3)))


class _Partner(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.send_response(503 if random.random() < 0.08 else 200)
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


@contextmanager
def partner_server() -> Iterator[str]:
    """The URL of a server that takes webhooks, and now and then refuses one."""
    with ThreadingHTTPServer((LOOPBACK, 0), _Partner) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{LOOPBACK}:{server.server_port}/hooks"
        finally:
            server.shutdown()
