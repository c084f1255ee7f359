-- Work that any worker may do. None of it waits for a job that someone else has locked.

CREATE FUNCTION promote(p_ns bigint, p_now float8, p_limit bigint)
RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    v_now float8 := _clock(p_now);
    v_gone status[];
BEGIN
    WITH gone AS (
        DELETE FROM scheduled WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM scheduled WHERE ns = p_ns AND run_at <= v_now
            ORDER BY run_at, seq LIMIT p_limit FOR UPDATE SKIP LOCKED))
        RETURNING *
    )
    SELECT array_agg(ROW(gone.*)::status) INTO v_gone FROM gone;
    IF v_gone IS NULL THEN
        RETURN 0;
    END IF;
    PERFORM _shift(p_ns, v_gone, ARRAY(
        SELECT (seq, ns, pair, version + 1, run_at, started_at, ended_at, rank, size, watched,
                'queued', key, worker, ledger, result)::status
        FROM unnest(v_gone)), false);
    PERFORM _hint(p_ns, 'jobs');
    RETURN cardinality(v_gone);
END $$;

-- A row if the job has a child that is neither completed nor cancelled.
CREATE FUNCTION _needing(p_ns bigint, p_seq bigint)
RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true FROM edges e,
        LATERAL (SELECT pair, seq FROM job WHERE id = e.child AND ns = p_ns LIMIT 1) child,
        LATERAL (SELECT FROM status WHERE pair = child.pair AND seq = child.seq
                 AND state NOT IN ('completed', 'cancelled') LIMIT 1) unfinished
    WHERE e.parent = (SELECT id FROM job WHERE seq = p_seq) AND e.ns = p_ns
    LIMIT 1
$$;

CREATE FUNCTION _delete_bodies(p_ns bigint, p_seqs bigint[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_ids text[];
BEGIN
    WITH gone AS (DELETE FROM job WHERE seq = ANY (p_seqs) RETURNING id)
    SELECT array_agg(id) INTO v_ids FROM gone;
    DELETE FROM notes WHERE job_id = ANY (v_ids) AND ns = p_ns;
    DELETE FROM edges WHERE parent = ANY (v_ids) AND ns = p_ns;
    DELETE FROM edges WHERE ctid = ANY (ARRAY(
        SELECT e.ctid FROM unnest(v_ids) AS gone (id), LATERAL (
            SELECT ctid FROM edges WHERE child = gone.id AND ns = p_ns AND position >= -1
            ORDER BY position OFFSET 0) e));
END $$;

-- Deletes up to `p_limit` of these jobs that ended before the time and are no longer needed.
CREATE FUNCTION _delete_ended(
    p_ns bigint, p_pair bigint, p_state text, p_seqs bigint[], p_before float8, p_limit bigint
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    v_rows tid[];
    v_gone bigint[];
BEGIN
    v_rows := ARRAY(
        SELECT ctid FROM status WHERE state = p_state AND ctid = ANY (ARRAY(
            SELECT address FROM _rows_in(p_state, p_pair, p_seqs) s
            WHERE ended_at < p_before AND (SELECT * FROM _needing(p_ns, s.seq)) IS NULL
            LIMIT p_limit))
        FOR UPDATE SKIP LOCKED);

    -- A child may have been added between that snapshot and the lock.
    WITH gone AS (
        DELETE FROM status s WHERE state = p_state AND ctid = ANY (v_rows)
            AND (SELECT * FROM _needing(p_ns, s.seq)) IS NULL
        RETURNING seq
    )
    SELECT array_agg(seq) INTO v_gone FROM gone;
    IF v_gone IS NULL THEN
        RETURN 0;
    END IF;
    PERFORM _delete_bodies(p_ns, v_gone);
    INSERT INTO tallies (ns, pair, state, jobs)
    VALUES (p_ns, p_pair, p_state, -cardinality(v_gone));
    RETURN cardinality(v_gone);
END $$;

-- The jobs' rows in `endings` stay until a purge comes to them.
CREATE FUNCTION delete_jobs(p_ns bigint, p_ids text[])
RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT coalesce(sum(_delete_ended(p_ns, pair, state, seqs, 'infinity', NULL)), 0)
        FROM (SELECT pair, array_agg(seq) AS seqs FROM _find(p_ns, p_ids) GROUP BY pair) AS jobs,
             unnest('{completed,failed,cancelled}'::text[]) AS state);
END $$;

-- Purges among the jobs of some rows of `endings`, and leaves one row for those that remain.
CREATE FUNCTION _purge_batch(
    p_ns bigint, p_pair bigint, p_state text, p_before float8, p_limit bigint, p_endings tid[],
    p_seqs bigint[]
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    v_purged bigint := _delete_ended(p_ns, p_pair, p_state, p_seqs, p_before, p_limit);
    v_left bigint[];
    v_first_end float8;
BEGIN
    SELECT array_agg(DISTINCT seq), min(ended_at) INTO v_left, v_first_end
    FROM _rows_in(p_state, p_pair, p_seqs);
    IF v_left IS NULL OR cardinality(v_left) < cardinality(p_seqs) THEN
        DELETE FROM endings WHERE ctid = ANY (p_endings);
        INSERT INTO endings SELECT p_pair, v_first_end, p_state, v_left WHERE v_left IS NOT NULL;
    END IF;
    RETURN v_purged;
END $$;

CREATE FUNCTION _purge_pair(
    p_ns bigint, p_pair bigint, p_state text, p_before float8, p_limit bigint
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    v_endings CURSOR FOR
        SELECT ctid AS address, seqs FROM endings
        WHERE pair = p_pair AND state = p_state AND ended_at < p_before
        ORDER BY ended_at FOR UPDATE SKIP LOCKED;
    v_ending record;
    v_rows tid[];
    v_seqs bigint[];
    v_purged bigint := 0;
BEGIN
    OPEN v_endings;
    WHILE v_purged < p_limit LOOP
        v_rows := '{}';
        v_seqs := '{}';
        WHILE cardinality(v_seqs) < 500 LOOP
            FETCH v_endings INTO v_ending;
            EXIT WHEN NOT FOUND;
            v_rows := v_rows || v_ending.address;
            v_seqs := v_seqs || v_ending.seqs;
        END LOOP;
        EXIT WHEN v_rows = '{}';
        v_purged := v_purged
            + _purge_batch(p_ns, p_pair, p_state, p_before, p_limit - v_purged, v_rows, v_seqs);
    END LOOP;
    CLOSE v_endings;
    RETURN v_purged;
END $$;

CREATE FUNCTION purge(
    p_ns bigint, p_states text[], p_queue text, p_task text, p_before float8, p_limit bigint
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    v_of record;
    v_purged bigint := 0;
BEGIN
    FOR v_of IN
        SELECT pair, state FROM _matching_pairs(p_ns, p_queue, p_task), unnest(p_states) AS state
        WHERE _ended(state)
    LOOP
        EXIT WHEN v_purged >= p_limit;
        v_purged := v_purged
            + _purge_pair(p_ns, v_of.pair, v_of.state, p_before, p_limit - v_purged);
    END LOOP;
    RETURN v_purged;
END $$;

-- Sums up the tallies that no cursor still needs, for all namespaces, at most every 10 s.
CREATE FUNCTION fold() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE format SET folded_at = now() WHERE version = (
        SELECT version FROM format WHERE folded_at NOT BETWEEN now() - interval '10 s' AND now()
        FOR UPDATE SKIP LOCKED);
    IF FOUND THEN
        WITH gone AS (DELETE FROM tallies WHERE at < now() - interval '30 s' RETURNING *)
        INSERT INTO tallies (ns, pair, state, jobs)
        SELECT ns, pair, state, sum(jobs) FROM gone GROUP BY 1, 2, 3 HAVING sum(jobs) <> 0;
    END IF;
END $$;
