"""Failed jobs, grouped by what went wrong."""

from collections import Counter
from datetime import UTC, datetime
from typing import NamedTuple

from starlette.responses import Response

from oxcart.dashboard import search
from oxcart.dashboard.view import View
from oxcart.model import JobRow, State
from oxcart.operations import job_filter

GROUPS_SHOWN = 30


class Group(NamedTuple):
    example: search.Summary
    jobs: int
    first: datetime
    last: datetime


def dead_letters(view: View) -> Response:
    store, task = view.engine.store, view.query.get("task") or None
    rows = store.scan(job_filter(State.FAILED, task, None), search.MOST_EXAMINED, bare=True)
    alike: dict[tuple[str, str], list[JobRow]] = {}
    for row in rows:
        alike.setdefault(search.error_kind(row), []).append(row)
    by_task = Counter[str]()
    for count in store.counts():
        if count.state is State.FAILED:
            by_task[count.task] += count.jobs
    return view.render(
        "dead_letters",
        groups=_groups(view, sorted(alike.values(), key=len, reverse=True)[:GROUPS_SHOWN]),
        kinds=len(alike),
        examined=len(rows),
        task=task,
        total=by_task[task] if task else by_task.total(),
        by_task=by_task,
    )


def _groups(view: View, alike: list[list[JobRow]]) -> list[Group]:
    examples = view.engine.store.read([rows[0].id for rows in alike])
    summaries = {each.info.id: each for each in search.summaries(view, list(examples.values()))}
    groups = []
    for rows in alike:
        if example := summaries.get(rows[0].id):
            ends = [datetime.fromtimestamp(row.ended_at or 0, UTC) for row in rows]
            groups.append(Group(example, len(rows), min(ends), max(ends)))
    return groups
