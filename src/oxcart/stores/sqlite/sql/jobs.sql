-- Writing jobs. A plural parameter, such as :seqs, is a JSON array.

-- name: find_lane
SELECT id FROM lane WHERE namespace = :namespace AND queue = :queue AND task = :task;

-- name: add_lane
INSERT INTO lane (namespace, queue, task) VALUES (:namespace, :queue, :task) RETURNING id;

-- name: last_seq
SELECT max(purged_seq, coalesce((SELECT max(seq) FROM job), 0)) FROM counter;

-- name: add_job
INSERT OR IGNORE INTO job (
    seq, namespace, lane, id, state, key, priority, created_at, run_at,
    worker, started_at, ended_at, options, ledger, result, args
) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?);

-- name: add_plain_job
-- Stores nothing if the lane is new, the id is taken or the record is not at the expected version.
INSERT OR IGNORE INTO job (
    seq, namespace, lane, id, state, key, priority, created_at, run_at, options, ledger, args
) VALUES (
    (SELECT max(purged_seq, coalesce((SELECT max(seq) FROM job), 0)) + 1 FROM counter),
    ?1,
    (
        SELECT id FROM lane
        WHERE namespace = ?1 AND queue = ?2 AND task = ?3
            AND ?5 = coalesce((SELECT version FROM record WHERE namespace = ?1 AND key = ?4), 0)
    ),
    ?6, 'queued', '', ?7, ?8, ?9, ?10, ?11, ?12
);

-- name: place_last_queued
INSERT OR FAIL INTO ready
SELECT lane, key, -priority, run_at, seq FROM job WHERE seq = last_insert_rowid();

-- name: seqs_past
SELECT seq FROM job WHERE seq > :seq;

-- name: update_job
UPDATE job
SET state = ?2, run_at = ?3, key = ?4, options = ?5, ledger = ?6, result = ?7, worker = ?8,
    started_at = ?9, ended_at = ?10, args = coalesce(?11, args), writes = writes + 1
WHERE seq = ?1;

-- name: locate
SELECT job.id, seq, version, state, lane, job.key
FROM json_each(:ids) AS wanted
CROSS JOIN job_now AS job ON job.namespace = :namespace AND job.id = wanted.value;

-- name: place_queued
INSERT OR FAIL INTO ready
SELECT lane, job.key, -priority, run_at, seq FROM json_each(:seqs) CROSS JOIN job ON seq = value;

-- name: place_running
INSERT INTO claim
SELECT seq, namespace, lane, job.key, worker, started_at
FROM json_each(:seqs) CROSS JOIN job ON seq = value;

-- name: place_ended
INSERT INTO outcome
SELECT seq, lane, state, worker, started_at, ended_at, result
FROM json_each(:seqs) CROSS JOIN job ON seq = value;

-- name: unplace_queued
DELETE FROM ready
WHERE (lane, key, rank, run_at, seq) = (
    SELECT lane, key, -priority, run_at, seq FROM job WHERE seq = ?
);

-- name: unplace_running
DELETE FROM claim WHERE seq = ?;

-- name: unplace_ended
DELETE FROM outcome WHERE seq = ?;

-- name: set_head
INSERT INTO head (lane, key, rank, run_at, seq)
SELECT lane, key, rank, run_at, seq FROM ready WHERE lane = ?1 AND key = ?2
ORDER BY rank, run_at, seq LIMIT 1
ON CONFLICT DO UPDATE SET rank = excluded.rank, run_at = excluded.run_at, seq = excluded.seq
WHERE seq != excluded.seq OR run_at != excluded.run_at;

-- name: drop_head
DELETE FROM head
WHERE lane = ?1 AND key = ?2 AND NOT EXISTS (SELECT 1 FROM ready WHERE lane = ?1 AND key = ?2);

-- name: watch
INSERT OR IGNORE INTO watched SELECT value FROM json_each(:seqs);

-- name: notify_watched
INSERT INTO mail (namespace, job_id)
SELECT namespace, job.id
FROM json_each(:seqs) CROSS JOIN watched ON watched.seq = value CROSS JOIN job USING (seq);

-- name: promote
UPDATE job SET state = 'queued', writes = writes + 1
WHERE seq IN (
    SELECT seq FROM job INDEXED BY job_due
    WHERE namespace = :namespace AND state = 'scheduled' AND run_at <= :now
    ORDER BY run_at, seq LIMIT :limit
)
RETURNING seq, lane, key;

-- name: purgeable
SELECT job.seq, job.id, job.lane
FROM lane
CROSS JOIN json_each(:states) AS wanted
CROSS JOIN outcome ON outcome.lane = lane.id AND outcome.state = wanted.value
CROSS JOIN job USING (seq)
WHERE lane.namespace = :namespace
    AND queue = coalesce(:queue, queue) AND task = coalesce(:task, task)
    AND outcome.ended_at < :ended_before
    AND NOT EXISTS (
        SELECT 1 FROM edge
        CROSS JOIN job_now AS child ON child.namespace = edge.namespace AND child.id = edge.child
        WHERE edge.namespace = :namespace AND edge.parent = job.id
            AND child.state NOT IN ('completed', 'cancelled')
    )
LIMIT :limit;

-- name: deletable
SELECT job.seq, job.id, job.lane
FROM job CROSS JOIN outcome USING (seq)
WHERE job.namespace = :namespace AND job.id IN (SELECT value FROM json_each(:ids))
    AND NOT EXISTS (
        SELECT 1 FROM edge
        CROSS JOIN job_now AS child ON child.namespace = edge.namespace AND child.id = edge.child
        WHERE edge.namespace = :namespace AND edge.parent = job.id
            AND child.state NOT IN ('completed', 'cancelled')
    );

-- name: purge
UPDATE counter SET purged_seq = max(purged_seq, (SELECT max(seq) FROM job));
DELETE FROM job WHERE seq IN (SELECT value FROM json_each(:seqs));
DELETE FROM outcome WHERE seq IN (SELECT value FROM json_each(:seqs));
DELETE FROM watched WHERE seq IN (SELECT value FROM json_each(:seqs));
DELETE FROM note WHERE namespace = :namespace AND job_id IN (SELECT value FROM json_each(:ids));
DELETE FROM edge WHERE namespace = :namespace AND parent IN (SELECT value FROM json_each(:ids));
DELETE FROM edge INDEXED BY edge_by_child
WHERE namespace = :namespace AND child IN (SELECT value FROM json_each(:ids));

-- name: drop_lane_if_unused
-- Every claim looks at every lane, so those of passing queues and tasks must not pile up.
DELETE FROM lane
WHERE id = ?1
    AND NOT EXISTS (SELECT 1 FROM outcome WHERE lane = ?1)
    AND NOT EXISTS (SELECT 1 FROM ready WHERE lane = ?1)
    AND NOT EXISTS (SELECT 1 FROM claim WHERE lane = ?1)
    AND NOT EXISTS (SELECT 1 FROM job WHERE lane = ?1 AND state = 'waiting')
    AND NOT EXISTS (SELECT 1 FROM job WHERE lane = ?1 AND state = 'scheduled');
