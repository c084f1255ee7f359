-- A map of the tables.
--
--   namespace  gives each namespace a small number
--   pair       gives each (namespace, queue, task) a small number. A lane is a pair and a key
--   job        every job, in full. Claiming a job and completing it leave this wide row alone:
--     ready      the queued jobs, lane by lane and in order
--     claim      the running jobs. It overrides the job's row
--     outcome    the ended jobs. It overrides the job's row
--     watched    the jobs whose end must leave a notice
--   spending   the claims that still count against each rate
--   worker     leases
--   mail       the inbox
--   edge       which jobs depend on which
--   note       progress and saved steps
--   record     small versioned values
--   counter    numbers that must never be used again
--
--   job_now    (view) each job with its overrides applied
--   lane_head  (view) the first queued job of each job's lane, and whether the job overtakes it
--   ended_job  (view) each ended job, with a child that still needs it
--   enqueue    (view) an insert into it stores a plain queued job, in a single statement
--   jobs       (view) the same for people: the only name here that is public
--
-- Times are Unix seconds. `rank` is minus the priority, so that every column of an order ascends.
-- Nothing here may need a SQLite newer than 3.40, since other programs read the `jobs` view.

CREATE TABLE namespace (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE
);

CREATE TABLE pair (
    id INTEGER PRIMARY KEY,
    namespace INTEGER NOT NULL,
    queue TEXT NOT NULL,
    task TEXT NOT NULL,
    UNIQUE (namespace, queue, task)
);

CREATE TABLE job (
    seq INTEGER PRIMARY KEY,
    namespace INTEGER NOT NULL,
    pair INTEGER NOT NULL,
    id TEXT NOT NULL,
    state TEXT NOT NULL,
    key TEXT NOT NULL,
    priority INTEGER NOT NULL,
    created_at REAL NOT NULL,
    run_at REAL NOT NULL,
    writes INTEGER NOT NULL DEFAULT 0,
    worker TEXT,
    started_at REAL,
    ended_at REAL,
    -- Large values come last, as reading a column walks past all those before it.
    options BLOB,
    ledger BLOB,
    result BLOB,
    args BLOB NOT NULL
);
CREATE UNIQUE INDEX job_by_id ON job (namespace, id);
CREATE INDEX job_waiting ON job (pair) WHERE state = 'waiting';
CREATE INDEX job_scheduled ON job (pair, started_at, run_at) WHERE state = 'scheduled';
CREATE INDEX job_due ON job (namespace, run_at) WHERE state = 'scheduled';

CREATE TABLE ready (
    pair INTEGER NOT NULL,
    key TEXT NOT NULL,
    rank INTEGER NOT NULL,
    run_at REAL NOT NULL,
    seq INTEGER NOT NULL,
    -- Set only on the first job of each keyed lane: 0, or the time until which the lane is parked.
    head_from REAL,
    PRIMARY KEY (pair, key, rank, run_at, seq)
) WITHOUT ROWID;
-- With this, a claim need not visit every key.
CREATE INDEX heads ON ready (pair, head_from, rank, run_at, seq) WHERE head_from IS NOT NULL;

CREATE TABLE claim (
    seq INTEGER PRIMARY KEY,
    namespace INTEGER NOT NULL,
    pair INTEGER NOT NULL,
    key TEXT NOT NULL,
    worker TEXT,
    started_at REAL
);

-- `seq` is not the rowid, so that jobs which end together share pages however far apart they began.
CREATE TABLE outcome (
    seq INTEGER NOT NULL UNIQUE,
    pair INTEGER NOT NULL,
    state TEXT NOT NULL,
    worker TEXT,
    started_at REAL,
    ended_at REAL,
    -- A child that a purge found to need this job. Purges skip the job until that one ends or goes.
    aside_for INTEGER,
    result BLOB
);
CREATE INDEX outcome_by_age ON outcome (pair, state, aside_for, ended_at);
CREATE INDEX outcome_aside ON outcome (aside_for) WHERE aside_for IS NOT NULL;

CREATE TABLE watched (seq INTEGER PRIMARY KEY);

CREATE TABLE spending (
    namespace INTEGER NOT NULL,
    gate TEXT NOT NULL,
    key TEXT NOT NULL,
    until REAL NOT NULL,
    claims INTEGER NOT NULL,
    PRIMARY KEY (namespace, gate, key, until)
) WITHOUT ROWID;
CREATE INDEX spending_by_age ON spending (namespace, until);

CREATE TABLE worker (
    namespace INTEGER NOT NULL,
    id TEXT NOT NULL,
    lease REAL NOT NULL,
    beat_at REAL NOT NULL,
    sequence INTEGER,
    revoked INTEGER NOT NULL DEFAULT 0,
    info BLOB NOT NULL,
    PRIMARY KEY (namespace, id)
);

CREATE TABLE mail (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    namespace INTEGER NOT NULL,
    due_at REAL NOT NULL DEFAULT 0,
    job_id TEXT NOT NULL,
    body BLOB
);
CREATE INDEX mail_due ON mail (namespace, due_at);

CREATE TABLE edge (
    namespace INTEGER NOT NULL,
    parent TEXT NOT NULL,
    child TEXT NOT NULL,
    position INTEGER NOT NULL,
    open INTEGER NOT NULL,
    PRIMARY KEY (namespace, parent, child)
) WITHOUT ROWID;
CREATE INDEX edge_by_child ON edge (namespace, child, position);
CREATE INDEX edge_open ON edge (namespace, parent, child) WHERE open;

CREATE TABLE note (
    namespace INTEGER NOT NULL,
    job_id TEXT NOT NULL,
    key TEXT NOT NULL,
    value BLOB NOT NULL,
    PRIMARY KEY (namespace, job_id, key)
);

CREATE TABLE record (
    namespace INTEGER NOT NULL,
    key TEXT NOT NULL,
    version INTEGER NOT NULL,
    value BLOB NOT NULL,
    PRIMARY KEY (namespace, key)
);

CREATE TABLE counter (
    purged_seq INTEGER NOT NULL,
    record_version INTEGER NOT NULL
);
INSERT INTO counter VALUES (0, 0);

CREATE VIEW job_now AS
SELECT
    job.seq, job.namespace, job.pair, job.id, pair.queue, pair.task, job.key, job.priority,
    job.created_at, job.run_at, job.options, job.ledger, job.args,
    coalesce(outcome.state, iif(claim.seq, 'running', job.state)) AS state,
    iif(outcome.seq, outcome.worker, iif(claim.seq, claim.worker, job.worker)) AS worker,
    iif(outcome.seq, outcome.started_at, iif(claim.seq, claim.started_at, job.started_at))
        AS started_at,
    iif(outcome.seq, outcome.ended_at, job.ended_at) AS ended_at,
    iif(outcome.seq, outcome.result, job.result) AS result,
    watched.seq IS NOT NULL AS watched,
    -- Between two writes of its row, a job can only be claimed and then end. `seq` sets it apart
    -- from an earlier, purged job with the same id.
    (job.seq << 16) + 3 * job.writes + iif(outcome.seq, 2, claim.seq IS NOT NULL) AS version
FROM job
LEFT JOIN pair ON pair.id = job.pair
LEFT JOIN claim ON claim.seq = job.seq
LEFT JOIN outcome ON outcome.seq = job.seq
LEFT JOIN watched ON watched.seq = job.seq;

CREATE VIEW lane_head AS
SELECT
    job.seq AS job, head.*,
    (-job.priority, job.run_at, job.seq) < (head.rank, head.run_at, head.seq) AS overtaken
FROM job
CROSS JOIN ready AS head ON head.pair = job.pair AND head.key = job.key
    AND (head.rank, head.run_at, head.seq) = (
        SELECT rank, run_at, seq FROM ready WHERE pair = job.pair AND key = job.key
        ORDER BY rank, run_at, seq LIMIT 1
    );

CREATE VIEW ended_job AS
SELECT
    job.seq, job.namespace, outcome.pair, job.id, outcome.state, outcome.ended_at, aside_for,
    (
        -- Ids mostly rise with time, so the last child is the likeliest to be unfinished.
        SELECT child.seq FROM edge
        CROSS JOIN job_now AS child ON child.namespace = edge.namespace AND child.id = edge.child
        WHERE edge.namespace = job.namespace AND edge.parent = job.id
            AND child.state NOT IN ('completed', 'cancelled')
        ORDER BY edge.child DESC LIMIT 1
    ) AS needed_by
FROM outcome JOIN job USING (seq);

-- Stores nothing if the pair is new, the id is taken or the record `guard` is not at `version`.
CREATE VIEW enqueue (
    namespace, guard, version, queue, task, id, priority, created_at, run_at, options, ledger, args
) AS SELECT NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL WHERE false;

CREATE TRIGGER enqueue INSTEAD OF INSERT ON enqueue
WHEN new.version = coalesce(
    (SELECT version FROM record WHERE namespace = new.namespace AND key = new.guard), 0
)
BEGIN
    INSERT OR IGNORE INTO job (
        seq, namespace, pair, id, state, key, priority, created_at, run_at, options, ledger, args
    ) VALUES (
        (SELECT max(purged_seq, coalesce((SELECT max(seq) FROM job), 0)) + 1 FROM counter),
        new.namespace,
        (
            SELECT id FROM pair
            WHERE namespace = new.namespace AND queue = new.queue AND task = new.task
        ),
        new.id, 'queued', '', new.priority, new.created_at, new.run_at,
        new.options, new.ledger, new.args
    );
    INSERT INTO ready
    SELECT pair, key, -priority, run_at, seq, NULL FROM job
    WHERE seq = last_insert_rowid() AND changes();
END;

-- For your own queries, from another process. `args` and `result` are JSON text. `worker` and
-- `started_at` are those of the latest attempt.
CREATE VIEW jobs AS
SELECT
    namespace.name AS namespace, job_now.id, queue, task, state, priority,
    CAST(args AS TEXT) AS args, CAST(result AS TEXT) AS result,
    created_at, run_at, started_at, ended_at, worker
FROM namespace
JOIN job_now ON job_now.namespace = namespace.id;
