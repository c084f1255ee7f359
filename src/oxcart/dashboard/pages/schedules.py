"""Schedules, and when each runs next."""

from starlette.responses import Response

from oxcart import codec, formats
from oxcart.dashboard.pages import MOST_ROWS
from oxcart.dashboard.view import View
from oxcart.masking import mask
from oxcart.schedules import ScheduleInfo


def schedules(view: View) -> Response:
    text = view.query.get("q", "").strip()
    found = [s for s in view.app.schedules.list() if text.casefold() in s.name.casefold()]
    return view.render(
        "schedules",
        schedules=[(schedule, _arguments(view, schedule)) for schedule in found[:MOST_ROWS]],
        total=len(found),
        text=text,
    )


def _arguments(view: View, schedule: ScheduleInfo) -> str:
    args = codec.plain(schedule.args)
    return formats.clipped(formats.arguments(args if view.reveal else mask(args)))
