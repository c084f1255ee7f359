-- Format 1. Everything lives in the schema `oxcart`.
--
--   format      one row: the format's version, and an identity for this database
--   pairs       the names behind each (namespace, queue, task)
--   job         what seldom changes: id, arguments, options
--   status      one narrow row for each job, which moves between these partitions:
--     waiting, scheduled, ready (queued, no key), keyed (queued), running,
--     completed, failed, cancelled
--   endings     the jobs that ended together, by time, for purging
--   heads       where each keyed lane begins
--   tallies     a log of arrivals and departures, for counts and for claim cursors
--   rates       claims that still count against a rate
--   workers     leases
--   fences      the last exchange of each worker that is not revoked
--   inbox, edges, notes, records     as in the store contract
--   jobs        a read-only view, for people: the only part that is a public interface
--
-- A role that does not own the schema needs USAGE on it and on its sequences, and SELECT, INSERT,
-- UPDATE and DELETE on its tables.
--
-- `ns` and `pair` are 64-bit hashes of names, so no write waits for a number to be handed out.
-- `rank` is minus the priority, so that a lane is in order by (rank, run_at, seq).
--
-- Where two indexes begin alike, one has a predicate that every row meets. Only the queries meant
-- for it imply that predicate, so bad statistics cannot lead the others to it.

CREATE TABLE format (
    version integer PRIMARY KEY,
    identity uuid NOT NULL DEFAULT gen_random_uuid(),
    folded_at timestamptz NOT NULL DEFAULT now()
);
INSERT INTO format (version) VALUES (1);

CREATE TABLE pairs (
    pair bigint PRIMARY KEY,
    ns bigint NOT NULL,
    namespace text COLLATE "C" NOT NULL,
    queue text COLLATE "C" NOT NULL,
    task text COLLATE "C" NOT NULL
);
CREATE INDEX ON pairs (ns);

CREATE SEQUENCE job_seq;
CREATE TABLE job (
    seq bigint PRIMARY KEY,
    ns bigint NOT NULL,
    pair bigint NOT NULL,
    created_at float8 NOT NULL,
    id text COLLATE "C" NOT NULL,
    args bytea NOT NULL,
    options bytea,
    UNIQUE (id, ns)
);
-- Compressing with pglz takes longer than writing the bytes.
ALTER TABLE job ALTER args SET STORAGE EXTERNAL;

CREATE TABLE status (
    seq bigint,
    ns bigint,
    pair bigint,
    version bigint,
    run_at float8,
    started_at float8,
    ended_at float8,
    rank integer,
    size integer,
    watched boolean,
    state text COLLATE "C",
    key text COLLATE "C",
    worker text COLLATE "C",
    ledger bytea,
    result bytea
) PARTITION BY LIST (state);

CREATE TABLE waiting PARTITION OF status (PRIMARY KEY (pair, seq)) FOR VALUES IN ('waiting');

CREATE TABLE scheduled PARTITION OF status (PRIMARY KEY (pair, seq)) FOR VALUES IN ('scheduled');
CREATE INDEX ON scheduled (ns, run_at, seq) WHERE run_at IS NOT NULL;
CREATE INDEX ON scheduled (pair, (CASE WHEN started_at IS NULL THEN run_at ELSE '-infinity' END))
    WHERE size >= 0;

CREATE TABLE queued PARTITION OF status FOR VALUES IN ('queued') PARTITION BY LIST (key);
CREATE TABLE ready PARTITION OF queued (PRIMARY KEY (pair, seq)) FOR VALUES IN ('');
CREATE INDEX ON ready (pair, rank, run_at, seq) WHERE rank IS NOT NULL;
CREATE TABLE keyed PARTITION OF queued (PRIMARY KEY (pair, seq)) DEFAULT;
CREATE INDEX ON keyed (key, pair, rank, run_at, seq) WHERE rank IS NOT NULL;
CREATE INDEX ON keyed (pair, run_at) WHERE size >= 0;

CREATE TABLE running PARTITION OF status (PRIMARY KEY (seq)) FOR VALUES IN ('running');
CREATE INDEX ON running (key) WHERE key <> '';

CREATE TABLE completed PARTITION OF status (PRIMARY KEY (pair, seq)) FOR VALUES IN ('completed');
CREATE TABLE failed PARTITION OF status (PRIMARY KEY (pair, seq)) FOR VALUES IN ('failed');
CREATE TABLE cancelled PARTITION OF status (PRIMARY KEY (pair, seq)) FOR VALUES IN ('cancelled');

-- An index on `ended_at` would cost a tenth of a drain; this costs one row for each batch. A job
-- may have left the state since, but none of those that remain ended before `ended_at`. A
-- purge that finds jobs still needed gives them a row that names the child.
CREATE TABLE endings (
    pair bigint NOT NULL,
    ended_at float8,
    state text COLLATE "C" NOT NULL,
    seqs bigint[] NOT NULL,
    child_pair bigint,
    child_seq bigint
);
CREATE INDEX ON endings (pair, state, ended_at);
ALTER TABLE endings ALTER seqs SET STORAGE EXTERNAL, REPLICA IDENTITY FULL;

CREATE TABLE heads (
    pair bigint,
    seq bigint NOT NULL,
    run_at float8 NOT NULL,
    parked_until float8,
    rank integer NOT NULL,
    key text COLLATE "C",
    PRIMARY KEY (key, pair)
);
CREATE INDEX ON heads (pair, rank, run_at, seq) WHERE parked_until IS NULL;
CREATE INDEX ON heads (pair, parked_until) WHERE parked_until IS NOT NULL;

-- Rows are only added, so writers never wait for each other; `fold` sums up the old ones.
-- An arrival in `queued` also gives a place, (rank, run_at, seq), that none of its jobs is before.
-- Running jobs are few, so they are counted where they are and not here.
CREATE TABLE tallies (
    ns bigint NOT NULL,
    pair bigint NOT NULL,
    jobs bigint NOT NULL,
    xid xid8 NOT NULL DEFAULT pg_current_xact_id(),
    at timestamptz NOT NULL DEFAULT clock_timestamp(),
    seq bigint,
    run_at float8,
    rank integer,
    has_keys boolean NOT NULL DEFAULT false,
    state text COLLATE "C" NOT NULL
);
CREATE INDEX ON tallies (xid) WHERE rank IS NOT NULL;
ALTER TABLE tallies REPLICA IDENTITY FULL;

CREATE TABLE rates (
    ns bigint,
    until float8,
    claims bigint NOT NULL,
    gate text COLLATE "C",
    key text COLLATE "C",
    PRIMARY KEY (key, gate, ns, until)
);
CREATE INDEX ON rates (ns, until) WHERE claims > 0;

CREATE TABLE workers (
    ns bigint,
    lease float8 NOT NULL,
    beat_at float8 NOT NULL,
    revoked boolean NOT NULL DEFAULT false,
    id text COLLATE "C",
    info bytea NOT NULL,
    PRIMARY KEY (ns, id)
);

-- With `sequence` in the key, the live row is found first however many dead ones are pinned.
CREATE TABLE fences (
    ns bigint,
    sequence bigint,
    worker text COLLATE "C",
    PRIMARY KEY (ns, worker, sequence)
);

CREATE TABLE inbox (
    seq bigserial PRIMARY KEY,
    ns bigint NOT NULL,
    due_at float8 DEFAULT 0,
    job_id text NOT NULL DEFAULT '',
    body bytea
);
CREATE INDEX ON inbox (ns, due_at, seq) WHERE due_at IS NOT NULL;

CREATE TABLE edges (
    ns bigint,
    position bigint NOT NULL,
    open boolean NOT NULL,
    parent text COLLATE "C",
    child text COLLATE "C",
    PRIMARY KEY (parent, ns, child)
);
CREATE INDEX ON edges (parent, ns, child) WHERE open;
CREATE INDEX ON edges (child, ns, position) WHERE position >= -1;

CREATE TABLE notes (
    ns bigint,
    job_id text COLLATE "C",
    key text COLLATE "C",
    value bytea NOT NULL,
    PRIMARY KEY (job_id, ns, key)
);

CREATE SEQUENCE record_version;
CREATE TABLE records (
    ns bigint,
    version bigint NOT NULL,
    key text COLLATE "C",
    value bytea NOT NULL,
    PRIMARY KEY (ns, key)
);

-- Rows pass through these tables, so vacuum them by the number of dead rows and not by their
-- share. Cutting a file short would lock out claims.
DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY '{ready,keyed,running,scheduled,heads,inbox,rates,fences}'::text[] LOOP
        EXECUTE format(
            'ALTER TABLE %I SET (autovacuum_vacuum_scale_factor = 0.01,
                autovacuum_vacuum_threshold = 1000, vacuum_truncate = off)', name);
    END LOOP;
END $$;

CREATE VIEW jobs AS
SELECT p.namespace, j.id, p.queue, p.task, s.state, -s.rank AS priority,
       convert_from(j.args, 'UTF8') AS args,
       convert_from(s.result, 'UTF8') AS result,
       to_timestamp(j.created_at) AS created_at,
       to_timestamp(s.run_at) AS run_at,
       to_timestamp(s.started_at) AS started_at,
       to_timestamp(s.ended_at) AS ended_at,
       s.worker
FROM job j
JOIN status s USING (pair, seq)
JOIN pairs p USING (pair);

COMMENT ON VIEW jobs IS
    'Every Oxcart job, read-only. args and result are JSON text: cast them with ::jsonb.';
