"""What becomes of a job whose runner has died under it."""

from time import monotonic

from oxcart.engine.definition import Definition
from oxcart.model import Claim, Move
from oxcart.policy import outcomes
from oxcart.policy.ledger import read_terms
from oxcart.worker.handle import RunnerHandle
from oxcart.worker.lease import Lease


def fate(
    runner: RunnerHandle, claim: Claim, definition: Definition, lease: Lease, cause: str
) -> Move:
    if runner.aborted_move and runner.aborted_move.id == claim.id:
        return runner.aborted_move
    now, offset = monotonic(), lease.clock_offset
    started_at = runner.busy_since.get(claim.id, now)
    run = outcomes.Run(claim, lease.worker_id, started_at + offset, now + offset)
    terms = read_terms(claim.options)
    reason: outcomes.AbortReason | None = None
    if claim.id in runner.aborts:
        reason = runner.aborts[claim.id][0]
    elif claim.seq == runner.overdue and definition.timeout_for(terms):
        reason = "timeout"
    elif runner.was_killed:
        reason = "shutdown"
    if reason:
        retry, timeout = definition.retry_for(terms), definition.timeout_for(terms)
        return outcomes.aborted(run, reason, retry, timeout, definition.max_recoveries)
    return outcomes.runner_died(run, cause, len(runner.jobs()) == 1, definition.max_recoveries)
