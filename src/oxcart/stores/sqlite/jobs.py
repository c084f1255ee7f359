"""Writing job rows, and keeping the narrow table of each state in step with them."""

from collections.abc import Collection, Sequence

from oxcart.model import ENDED, JobFilter, JobRow, State
from oxcart.stores.contract import Conflict
from oxcart.stores.hints import TOPICS
from oxcart.stores.sqlite.session import Session, array

Spot = tuple[int, State, int, str]
"""Where a job is: (seq, state, lane, key)."""

_PLACES = {State.QUEUED: "queued", State.RUNNING: "running", **dict.fromkeys(ENDED, "ended")}


def insert(db: Session, rows: Sequence[JobRow]) -> set[str]:
    """Returns the ids that were taken."""
    lanes = {pair: _lane(db, *pair) for pair in {(row.queue, row.task) for row in rows}}
    last, namespace = db.value("last_seq"), db.namespace
    numbered = list(enumerate(rows, last + 1))
    values = [
        (
            seq, namespace, lanes[row.queue, row.task], row.id, row.state, row.key, row.priority,
            row.created_at, row.run_at, row.worker, row.started_at, row.ended_at,
            row.options, row.ledger, row.result, row.args,
        )
        for seq, row in numbered
    ]  # fmt: skip
    taken = set()
    if db.bulk("add_job", values) < len(rows):
        stored = {seq for (seq,) in db.rows("seqs_past", seq=last)}
        taken = {row.id for seq, row in numbered if seq not in stored}
        numbered = [(seq, row) for seq, row in numbered if seq in stored]
    place(db, [(seq, row.state, lanes[row.queue, row.task], row.key) for seq, row in numbered])
    if watched := [seq for seq, row in numbered if row.watched]:
        db.run("watch", seqs=array(watched))
    return taken


def update(db: Session, rows: Sequence[JobRow]) -> None:
    found = _locate(db, [row.id for row in rows])
    if any(found[row.id][0] != row.version for row in rows):
        raise Conflict("A job has changed since it was read")
    before = [found[row.id][1] for row in rows]
    _unplace(db, before)
    values = [
        (
            spot[0], row.state, row.run_at, row.key, row.options, row.ledger, row.result,
            row.worker, row.started_at, row.ended_at, row.args or None,
        )
        for spot, row in zip(before, rows, strict=True)
    ]  # fmt: skip
    db.each("update_job", values)
    after = [(spot[0], row.state, spot[2], row.key) for spot, row in zip(before, rows, strict=True)]
    place(db, after)
    notify(db, after)


def watch(db: Session, ids: Sequence[str]) -> None:
    spots = [spot for _, spot in _locate(db, ids).values()]
    db.run("watch", seqs=array([spot[0] for spot in spots]))
    notify(db, spots)


def promote(db: Session, now: float, limit: int) -> int:
    due = db.rows("promote", now=now, limit=limit)
    place(db, [(seq, State.QUEUED, lane, key) for seq, lane, key in due])
    return len(due)


def purge(db: Session, which: JobFilter, ended_before: float, limit: int) -> int:
    doomed = db.rows(
        "purgeable",
        states=array(sorted(ENDED.intersection(which.states or ENDED))),
        queue=which.queue,
        task=which.task,
        ended_before=ended_before,
        limit=limit,
    )
    return _delete(db, doomed)


def delete(db: Session, ids: Sequence[str]) -> int:
    return _delete(db, db.rows("deletable", ids=array(ids)))


def _delete(db: Session, doomed: Sequence[tuple[int, str, int]]) -> int:
    if doomed:
        seqs, ids, lanes = zip(*doomed, strict=True)
        db.run("purge", seqs=array(seqs), ids=array(ids))
        db.each("drop_lane_if_unused", [(lane,) for lane in set(lanes)])
    return len(doomed)


def place(db: Session, spots: Sequence[Spot]) -> None:
    """Enter jobs whose rows have just been written in the tables of their states."""
    for state in {spot[1] for spot in spots}:
        if state in _PLACES:
            seqs = [spot[0] for spot in spots if spot[1] == state]
            db.run(f"place_{_PLACES[state]}", seqs=array(seqs))
        if state in TOPICS:
            db.topics.add(TOPICS[state])
    if keyed := _keyed_lanes(spots):
        db.each("set_head", keyed)


def notify(db: Session, spots: Sequence[Spot]) -> None:
    """Add a notice for each of these jobs that has ended and is watched."""
    ended = [spot[0] for spot in spots if spot[1] in ENDED]
    if ended and db.run("notify_watched", seqs=array(ended)):
        db.topics.add("chores")


def replace_heads(db: Session, keyed: Collection[tuple[int, str]]) -> None:
    """After jobs have left these (lane, key) pairs."""
    if keyed:
        db.each("drop_head", keyed)
        db.each("set_head", keyed)


def _unplace(db: Session, spots: Sequence[Spot]) -> None:
    for state in {spot[1] for spot in spots} & _PLACES.keys():
        db.each(f"unplace_{_PLACES[state]}", [spot[:1] for spot in spots if spot[1] == state])
    replace_heads(db, _keyed_lanes(spots))


def _keyed_lanes(spots: Sequence[Spot]) -> set[tuple[int, str]]:
    return {(lane, key) for _, state, lane, key in spots if key and state == State.QUEUED}


def _locate(db: Session, ids: Sequence[str]) -> dict[str, tuple[int, Spot]]:
    """The version and spot of each job. All must exist."""
    found = {
        job_id: (version, (seq, state, lane, key))
        for job_id, seq, version, state, lane, key in db.rows("locate", ids=array(ids))
    }
    if len(found) < len(set(ids)):
        raise Conflict("A job no longer exists")
    return found


def _lane(db: Session, queue: str, task: str) -> int:
    lane: int | None = db.value("find_lane", queue=queue, task=task)
    return lane or int(db.value("add_lane", queue=queue, task=task))
