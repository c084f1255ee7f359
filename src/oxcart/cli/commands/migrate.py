"""`oxcart migrate`."""

import click

from oxcart.app import App
from oxcart.cli import output
from oxcart.cli.options import json_option, with_app


@click.command("migrate")
@json_option
@with_app(creates_store=True, default_project="oxcart")
def command(app: App, as_json: bool) -> None:
    """Create or upgrade the store's tables.

    Apps do this on first use. Run it to upgrade at a time of your choosing, or under a database
    role with rights that the app's own lacks. It needs only --url.
    """
    store = app.engine.store.describe()
    if as_json:
        output.print_json({"store": store})
    else:
        output.say(f"{store} is up to date")
