"""What the settings name by its path."""

from contextlib import contextmanager
from contextvars import ContextVar

tenant = ContextVar("tenant")


@contextmanager
def lifespan():
    yield "a client"
