"""Webhook endpoints in bulk, by way of the records that `oxcart.webhooks.records` describes."""

import os
from collections.abc import Sequence

from oxcart.backup.lines import Endpoint
from oxcart.model import Change
from oxcart.stores.contract import Store
from oxcart.webhooks.records import RECORDS

ENDPOINT = "/endpoint/"


def read(store: Store) -> list[Endpoint]:
    found = []
    for record in store.records(RECORDS):
        length, _, rest = record.key.removeprefix(RECORDS).partition(":")
        webhook, rest = rest[: int(length)], rest[int(length) :]
        if rest.startswith(ENDPOINT):
            found.append(Endpoint(webhook, rest.removeprefix(ENDPOINT), record.value.decode()))
    return found


def add(store: Store, endpoints: Sequence[Endpoint], change: Change) -> None:
    """Have `change` add those that are not there."""
    by_key = {_prefix(endpoint) + ENDPOINT + endpoint.id: endpoint for endpoint in endpoints}
    for key in by_key.keys() - store.get(list(by_key)).keys():
        prefix = _prefix(by_key[key])
        change.expect[key] = 0
        change.records[key] = by_key[key].settings.encode()
        # A new head and no journal make each producer read all the endpoints again.
        change.records[f"{prefix}/head"] = os.urandom(8).hex().encode()
        change.records[f"{prefix}/journal"] = None


def _prefix(endpoint: Endpoint) -> str:
    return f"{RECORDS}{len(endpoint.webhook)}:{endpoint.webhook}"
