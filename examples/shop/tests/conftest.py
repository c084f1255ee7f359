"""The shop with no server: its API and its partners are called in this process."""

import os
import tempfile

import pytest
from fastapi.testclient import TestClient

from oxcart.webhooks import new_secret
from partners import make_partners

DATA = tempfile.TemporaryDirectory()
os.environ.pop("DATABASE_URL", None)
os.environ.update(
    SHOP_DATA=DATA.name,
    SHOP_PARTNERS_URL="https://partners.invalid",
    SHOP_WEBHOOK_SECRET=new_secret(),
    SHOP_DASHBOARD_TOKEN="a-token-for-the-tests",
)


@pytest.fixture
def partners():
    return TestClient(make_partners(latency=0))


@pytest.fixture
def oxcart_app(partners, monkeypatch):
    """The app of the `harness` fixture. Its lifespan gets a client of the stand-in partners."""
    from shop import jobs

    monkeypatch.setattr(jobs, "connect", lambda: partners)
    return jobs.app


@pytest.fixture
def client(harness):
    from shop import db, web

    with TestClient(web.api, headers={"X-Tenant": "acme"}) as client:
        yield client
    db.Base.metadata.drop_all(db.engine)
