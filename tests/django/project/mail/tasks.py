import asyncio

from asgiref.sync import sync_to_async
from django.db import connections

from mysite.api import task
from orders.models import Order


@task(queue_name="mail", priority=10)
async def digest(heard=False):
    return await Order.objects.acount()


USED = []


@task
async def still_connected():
    """For each earlier job in this runner, whether its connection is open."""
    states = [connection.connection is not None for connection in USED]
    await Order.objects.acount()
    USED.append(await sync_to_async(lambda: connections["default"])())
    return states


@task
async def interrupted(heard=False):
    await asyncio.Event().wait()


@task
async def hang():
    await asyncio.Event().wait()
