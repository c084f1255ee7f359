"""`manage.py oxcart`."""

import argparse
import os
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from oxcart.cli import COMMANDS, main


class Command(BaseCommand):
    help = f"Run an oxcart command on this project's tasks: {', '.join(COMMANDS)}."

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER, metavar="COMMAND ...")

    def handle(self, *args: str, **options: Any) -> None:
        if any(arg.partition("=")[0] == "--environment" for arg in args):
            raise CommandError("Django makes the app before it reads --environment; set OXCART_ENV")
        os.environ["OXCART_APP"] = "oxcart.django:app"
        try:
            main(_without_djangos_options(args) or ["--help"], prog_name="manage.py oxcart")
        except SystemExit as exit:
            if exit.code:
                raise


def _without_djangos_options(args: tuple[str, ...]) -> list[str]:
    """Django has acted on these already, wherever on the line they were."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--settings")
    parser.add_argument("--pythonpath")
    return parser.parse_known_args(args)[1]
