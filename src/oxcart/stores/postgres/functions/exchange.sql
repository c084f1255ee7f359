-- Settling jobs and claiming more, in one round trip.

-- Completions arrive sorted by seq, and their seqs as runs, each of which takes one index scan.
-- A run goes from a seq in `p_firsts` to one in `p_lasts`, and has that many moves before it.
-- Says whether it added notices.
CREATE FUNCTION _complete(
    p_ns bigint, p_worker text, p_sequence bigint,
    p_firsts bigint[], p_lasts bigint[], p_befores bigint[],
    p_started_ats float8[], p_ended_ats float8[], p_results bytea[]
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    -- As a variable it is indexed. A subscript of the parameter would walk it from the start.
    v_results bytea[] := p_results;
    v_watched bigint[];
BEGIN
    WITH gone AS (
        DELETE FROM running
        USING (SELECT unnest(p_firsts), unnest(p_lasts), unnest(p_befores))
            AS run (first, last, before)
        WHERE seq BETWEEN first AND last AND worker = p_worker AND ns = p_ns
          AND p_sequence >= (SELECT sequence FROM fences WHERE ns = p_ns AND worker = p_worker
                             ORDER BY sequence DESC LIMIT 1)
        RETURNING seq, pair, version, run_at, rank, size, watched, key, ledger,
                  (before + seq - first + 1)::integer AS i
    ), placed AS (
        INSERT INTO completed
        SELECT seq, p_ns, pair, version + 1, run_at, p_started_ats[i], p_ended_ats[i], rank, size,
               watched, 'completed', key, p_worker, ledger, v_results[i]
        FROM gone
    ), logged AS (
        INSERT INTO endings
        SELECT pair, min(p_ended_ats[i]), 'completed', array_agg(seq) FROM gone GROUP BY pair
        RETURNING pair, cardinality(seqs) AS jobs
    ), tallied AS (
        INSERT INTO tallies (ns, pair, state, jobs) SELECT p_ns, pair, 'completed', jobs FROM logged
    )
    SELECT array_agg(seq) INTO v_watched FROM gone WHERE watched;
    IF v_watched IS NOT NULL THEN
        PERFORM _add_notices(p_ns, v_watched);
    END IF;
    RETURN v_watched IS NOT NULL;
END $$;

-- The completions of a large exchange, sent beside it on another connection. It takes no lock on
-- the fence, but reads it with the same snapshot as the jobs, so it cannot touch a later claim.
CREATE FUNCTION complete(
    p_ns bigint, p_topics text, p_worker text, p_sequence bigint,
    p_firsts bigint[], p_lasts bigint[], p_befores bigint[],
    p_started_ats float8[], p_ended_ats float8[], p_results bytea[]
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM _hint(p_ns, p_topics);
    RETURN _complete(p_ns, p_worker, p_sequence, p_firsts, p_lasts, p_befores, p_started_ats,
                     p_ended_ats, p_results);
END $$;

-- Any moves but plain completions. It is sent just before `exchange`, in the same transaction.
-- The moves are sorted by seq, so `width_bucket` finds a row's move by binary search.
CREATE FUNCTION move_jobs(
    p_ns bigint, p_worker text, p_seqs bigint[], p_started_ats float8[], p_ended_ats float8[],
    p_results bytea[], p_states text[], p_ledgers bytea[], p_run_ats float8[], p_keys text[],
    p_follow_ups bytea[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_gone status[];
    v_placed status[];
BEGIN
    PERFORM _lock_worker(p_ns, p_worker);
    WITH gone AS (
        DELETE FROM running WHERE seq = ANY (p_seqs) AND worker = p_worker AND ns = p_ns
        RETURNING *, ROW(running.*)::status AS was, width_bucket(seq, p_seqs) AS i
    ), mailed AS (
        INSERT INTO inbox (ns, body)
        SELECT p_ns, p_follow_ups[i] FROM gone WHERE p_follow_ups[i] IS NOT NULL
    )
    SELECT array_agg(was), array_agg((
        seq, ns, pair, version + 1, coalesce(p_run_ats[i], run_at), p_started_ats[i],
        p_ended_ats[i], rank, size, watched, p_states[i], coalesce(p_keys[i], key), worker,
        coalesce(p_ledgers[i], ledger), p_results[i])::status)
    INTO v_gone, v_placed FROM gone;
    PERFORM _shift(p_ns, v_gone, v_placed, true);
END $$;

-- The rest of what a worker needs about these jobs, in their order. Jobs that were enqueued together
-- are mostly claimed together, and then one scan finds them all.
CREATE FUNCTION _bodies(p_seqs bigint[], p_has_history boolean)
RETURNS SETOF body LANGUAGE sql STABLE AS $$
    SELECT j.seq, j.id, j.pair, coalesce(r.key, ''), j.args, j.options, r.ledger
    FROM (
        SELECT CASE WHEN p_seqs = ARRAY(
            SELECT generate_series(p_seqs[1], p_seqs[1] + cardinality(p_seqs) - 1))
        THEN cardinality(p_seqs) ELSE 1 END OFFSET 0
    ) AS run (jobs),
    unnest(p_seqs[:cardinality(p_seqs) / run.jobs]) AS first (seq),
    LATERAL (SELECT * FROM job WHERE seq >= first.seq AND seq < first.seq + run.jobs
             ORDER BY seq OFFSET 0) j
    LEFT JOIN LATERAL (SELECT * FROM running WHERE p_has_history AND seq = j.seq OFFSET 0) r ON true
    WHERE NOT p_has_history OR r.seq IS NOT NULL
$$;

-- As rows, large arguments are copied far less often than inside an array. A job that has been
-- taken from the worker since its claim may be left out.
CREATE FUNCTION bodies(p_seqs bigint[], p_has_history boolean)
RETURNS SETOF body LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT * FROM _bodies(p_seqs, p_has_history);
END $$;

-- Serves one want, a JSON object with the fields of `Want`, from each of its queues in turn. Adds
-- the queue and task of each pair that it looks at to `io_names`.
CREATE FUNCTION _claim(
    p_request request, p_want jsonb, p_fronts front[], p_gates text,
    INOUT io_claims claims, INOUT io_names text[]
) LANGUAGE plpgsql AS $$
DECLARE
    v_queue record;
    v_gates gate[];
BEGIN
    FOR v_queue IN
        SELECT array_agg(f ORDER BY rank, run_at, seq) AS fronts, bool_and(is_plain) AS is_plain,
               array_agg(ARRAY[queue, task]) AS names, min(parked_until) AS parked_until
        FROM unnest(p_fronts) f
        WHERE p_want -> 'tasks' ? task AND NOT p_want -> 'closed' ? queue
          AND (p_want -> 'queues' = 'null' OR p_want -> 'queues' ? queue)
        GROUP BY queue ORDER BY queue <= p_want ->> 'after', queue
    LOOP
        io_names := io_names || v_queue.names;
        IF v_queue.is_plain THEN
            io_claims := _claim_plain(p_request, v_queue.fronts, io_claims);
        ELSE
            IF v_gates IS NULL THEN
                v_gates := ARRAY(SELECT jsonb_populate_recordset(NULL::gate, p_gates::jsonb));
            END IF;
            io_claims.retry_at := least(io_claims.retry_at, v_queue.parked_until);
            io_claims := _claim_gated(p_request, v_queue.fronts, v_gates, io_claims);
        END IF;
        EXIT WHEN io_claims.more;
    END LOOP;
END $$;

-- The jobs of all wants are in one set of columns, and `o_ends` tells where each want's jobs end.
--
-- The reply is sent before the commit. Were it more than a socket holds, a client that had stopped
-- reading would keep our locks held. So large bodies are left out, for it to ask `bodies`.
CREATE FUNCTION exchange(
    p_ns bigint, p_now float8, p_topics text, p_worker text, p_sequence bigint,
    p_firsts bigint[], p_lasts bigint[], p_befores bigint[],
    p_started_ats float8[], p_ended_ats float8[], p_results bytea[],
    p_cursor text, p_wants jsonb, p_gates text, p_gated_queues text[], p_gated_tasks text[],
    p_max_bytes bigint, p_revision_key text,
    OUT o_revision bigint, OUT o_due_at float8, OUT o_mail_at float8, OUT o_cursor text,
    OUT o_ends integer[], OUT o_mores boolean[], OUT o_retry_ats float8[], OUT o_names text[],
    OUT o_seqs bigint[], OUT o_run_ats float8[], OUT o_has_history boolean, OUT o_is_gated boolean,
    OUT o_ids text[], OUT o_pairs bigint[], OUT o_keys text[], OUT o_args bytea[],
    OUT o_options bytea[], OUT o_ledgers bytea[]
) LANGUAGE plpgsql AS $$
DECLARE
    v_done text := _fence(p_ns, p_worker, p_sequence);
    v_survey record;
    v_want jsonb;
    v_got record;
    v_claims claims;
    v_reply_bytes integer;
BEGIN
    IF p_firsts IS NOT NULL THEN
        v_done := _complete(p_ns, p_worker, p_sequence, p_firsts, p_lasts, p_befores,
                            p_started_ats, p_ended_ats, p_results);
    END IF;
    IF p_wants IS NOT NULL THEN
        v_survey := _survey(p_ns, p_cursor::claim_cursor, p_gated_queues, p_gated_tasks);
        IF v_survey.o_parked_until <= _clock(p_now) THEN
            PERFORM _unpark(p_ns, _clock(p_now));
            v_survey := _survey(p_ns, p_cursor::claim_cursor, p_gated_queues, p_gated_tasks);
        END IF;
        o_cursor := v_survey.o_cursor;
        v_claims := ROW('{}', '{}', 0, false, false, '{}', false, NULL)::claims;
        FOR i IN 0 .. jsonb_array_length(p_wants) - 1 LOOP
            v_want := p_wants -> i;
            v_got := _claim(
                (p_ns, p_worker, p_now, _clock(p_now),
                 cardinality(v_claims.seqs) + (v_want -> 'count')::integer,
                 cardinality(v_claims.seqs)
                     + least((v_want -> 'free')::integer, (v_want -> 'count')::integer),
                 v_claims.bytes + p_max_bytes)::request,
                v_want, v_survey.o_fronts, p_gates,
                (v_claims.seqs, v_claims.run_ats, v_claims.bytes, v_claims.has_history,
                 v_claims.locks_gates, '{}', false, NULL)::claims, o_names);
            v_claims := v_got.io_claims;
            o_names := v_got.io_names;
            o_ends := o_ends || cardinality(v_claims.seqs);
            o_mores := o_mores || v_claims.more;
            o_retry_ats := o_retry_ats || v_claims.retry_at;
        END LOOP;
        v_reply_bytes := CASE WHEN v_claims.locks_gates THEN 60000 ELSE 400000 END;
        SELECT v_claims.seqs, v_claims.run_ats, v_claims.has_history, v_claims.locks_gates, b.*
        INTO o_seqs, o_run_ats, o_has_history, o_is_gated,
             o_ids, o_pairs, o_keys, o_args, o_options, o_ledgers
        FROM (SELECT) AS claimed LEFT JOIN (
            SELECT array_agg(id), array_agg(pair), array_agg(key) FILTER (WHERE v_claims.has_history), array_agg(args),
                   array_agg(options), array_agg(ledger) FILTER (WHERE v_claims.has_history)
            FROM _bodies(v_claims.seqs, v_claims.has_history)
            WHERE v_claims.bytes < v_reply_bytes AND v_claims.seqs <> '{}'
            HAVING v_claims.bytes + sum(50 + octet_length(id) + octet_length(key)
                + coalesce(octet_length(options), 0) + coalesce(octet_length(ledger), 0)) < v_reply_bytes
        ) b ON true;
    END IF;
    SELECT (SELECT version FROM records WHERE ns = p_ns AND key = p_revision_key),
           (SELECT run_at FROM scheduled WHERE ns = p_ns AND run_at IS NOT NULL
            ORDER BY run_at LIMIT 1),
           (SELECT due_at FROM inbox WHERE ns = p_ns AND due_at IS NOT NULL
            ORDER BY due_at LIMIT 1),
           _hint(p_ns, p_topics)
    INTO o_revision, o_due_at, o_mail_at, v_done;
END $$;
