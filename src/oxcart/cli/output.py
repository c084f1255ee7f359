"""Printing lines and JSON. Whatever passes through here is shown, never obeyed."""

import json
import sys
from datetime import datetime
from typing import Any

import click

from oxcart import codec
from oxcart.logs import harmless


def say(text: str) -> None:
    click.echo(harmless(text))


def remark(text: str) -> None:
    """Tell the person something that is no part of the command's output."""
    click.echo(harmless(text), err=True)


def print_json(value: Any) -> None:
    click.echo(json.dumps(codec.plain(value, limit=sys.maxsize), indent=2))


def local_time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S %Z}"
