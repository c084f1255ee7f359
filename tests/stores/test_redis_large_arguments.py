"""Large arguments are read after the claim's script, so faults can come between the two."""

from contextlib import closing

import pytest

from oxcart.errors import StoreUnavailable
from oxcart.model import JobRow, Want
from oxcart.stores.redis import RedisStore, replies
from tests.support.proxy import FaultProxy
from tests.support.redis import RedisServer


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
def proxy(server):
    with FaultProxy(server.port) as proxy:
        yield proxy


@pytest.fixture
def store(proxy):
    with closing(RedisStore(f"redis://127.0.0.1:{proxy.port}")) as store:
        store.open("shop")
        store.enlist("w", 10, b"")
        yield store


def put(store, id):
    store.insert([JobRow(id, "default", "task", id.encode() * 5000)], 0)


def claim(store, sequence):
    (offer,) = store.exchange("w", sequence, [], [Want(frozenset({"task"}), 10, 10)]).offers
    return {job.id: job.args for job in offer.claims}


def before_the_next_read(monkeypatch, fault):
    def offer(reply):
        monkeypatch.undo()
        fault()
        return replies.offer(reply)

    monkeypatch.setattr(replies, "offer", offer)


def test_they_are_asked_for_again_when_the_reply_is_lost(store, proxy):
    put(store, "a")
    proxy.lose_reply(b"{shop}:args")
    assert claim(store, 1) == {"a": b"a" * 5000}
    assert proxy.reply_lost.is_set()


def test_a_job_never_gets_those_of_one_that_took_its_seq(store, server, monkeypatch):
    def lose_the_job():
        server.crash()
        server.start()
        with closing(RedisStore(server.url)) as producer:
            producer.open("shop")
            put(producer, "b")

    server.client.save()
    put(store, "a")
    before_the_next_read(monkeypatch, lose_the_job)
    with pytest.raises(StoreUnavailable, match="lacks the arguments"):
        claim(store, 1)
    assert claim(store, 2) == {"b": b"b" * 5000}


def test_a_claim_is_in_doubt_when_a_stale_server_lacks_them(
    store, server, proxy, tmp_path, monkeypatch
):
    def reroute(old, new):
        proxy.target_port = new.port
        old.client.client_kill_filter(_type="normal", skipme=True)

    put(store, "a")
    with RedisServer(tmp_path) as stale:
        before_the_next_read(monkeypatch, lambda: reroute(server, stale))
        with pytest.raises(StoreUnavailable, match="lacks the arguments"):
            claim(store, 1)
        reroute(stale, server)
    assert [row.id for row in store.held("w")] == ["a"]
