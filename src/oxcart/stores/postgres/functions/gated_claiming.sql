-- Claiming from a queue in which some jobs have a gate or a key. It goes in rounds. Each finds the
-- open lanes, walks through their first jobs in order, and takes those that there is room for.

-- The first `p_depth` jobs of each lane, in order. An edge gives a row with no address instead.
-- Lanes with one key have the same `key_number`.
CREATE FUNCTION _candidates(p_lanes lane[], p_depth integer, p_skipped bigint[])
RETURNS SETOF candidate LANGUAGE sql STABLE AS $$
    SELECT job.*, l.key, l.rooms, l.ordinality::integer, l.key_number::integer, l.is_plain
    FROM (SELECT *, dense_rank() OVER (ORDER BY key) AS key_number
          FROM unnest(p_lanes) WITH ORDINALITY) l,
    LATERAL (
        SELECT * FROM _ready_from(l.pair, l.rank, l.run_at, l.seq, NULL)
        WHERE NOT l.is_edge AND l.key = '' AND seq <> ALL (p_skipped)
        UNION ALL
        SELECT * FROM _keyed_from(l.pair, l.key, l.rank, l.run_at, l.seq, NULL)
        WHERE NOT l.is_edge AND l.key <> '' AND seq <> ALL (p_skipped)
        UNION ALL
        SELECT l.rank, l.run_at, l.seq, 0, NULL WHERE l.is_edge
        LIMIT least(p_depth, l.jobs + 1)) job
    ORDER BY job.rank, job.run_at, job.seq
$$;

-- Chooses jobs until the claim is full, or until a job that was not read could be next.
CREATE FUNCTION _choose(
    p_request request, p_claims claims, p_lanes lane[], p_gates integer, p_depth integer,
    p_skipped bigint[], OUT o_jobs candidate[], OUT o_last candidate, OUT o_stop choice_stop,
    OUT o_retry_at float8
) LANGUAGE plpgsql AS $$
DECLARE
    v_bytes bigint := p_request.bytes - p_claims.bytes;
    v_count integer := p_request.count - cardinality(p_claims.seqs);
    v_free integer := p_request.free - cardinality(p_claims.seqs);
    -- A shared gate counts at its own number, and a keyed one a row further on for each key.
    v_admitted integer[] := array_fill(0, ARRAY[p_gates * (cardinality(p_lanes) + 1)]);
    v_unread integer[] := array_fill(p_depth, ARRAY[cardinality(p_lanes)]);
    v_job candidate;
    v_room room;
    v_at integer;
BEGIN
    o_jobs := '{}';
    o_stop := 'no jobs';
    <<jobs>>
    FOR v_job IN SELECT * FROM _candidates(p_lanes, p_depth, p_skipped) LOOP
        IF v_job.address IS NULL THEN
            o_stop := 'edge';
            EXIT;
        END IF;
        FOREACH v_room IN ARRAY v_job.rooms LOOP
            IF v_admitted[v_room.gate + v_room.keyed::integer * v_job.key_number * p_gates]
                >= v_room.jobs
            THEN
                o_retry_at := least(o_retry_at, _retry_at(p_request.now, v_room.shut_until));
                CONTINUE jobs;
            END IF;
        END LOOP;
        IF v_bytes <= 0 OR cardinality(o_jobs)
            >= (CASE WHEN cardinality(v_job.rooms) > 0 THEN v_free ELSE v_count END)
        THEN
            o_stop := 'full';
            EXIT;
        END IF;
        FOREACH v_room IN ARRAY v_job.rooms LOOP
            v_at := v_room.gate + v_room.keyed::integer * v_job.key_number * p_gates;
            v_admitted[v_at] := v_admitted[v_at] + 1;
        END LOOP;
        o_jobs := array_append(o_jobs, v_job);
        v_bytes := v_bytes - v_job.size;
        v_unread[v_job.lane] := v_unread[v_job.lane] - 1;
        IF v_unread[v_job.lane] = 0 THEN
            o_stop := 'depth';
            EXIT;
        END IF;
    END LOOP;
    IF o_stop <> 'no jobs' THEN
        o_last := v_job;
    END IF;
END $$;

-- Takes the chosen jobs. Also gives those that someone else had locked, and how many lanes it met.
CREATE FUNCTION _take_chosen(
    p_request request, p_jobs candidate[], INOUT io_claims claims, OUT o_missed bigint[],
    OUT o_lanes integer
) LANGUAGE plpgsql AS $$
DECLARE
    v_jobs record;
    v_ready taken := ('{}', 0, false);
    v_keyed taken := v_ready;
BEGIN
    SELECT array_agg(seq) AS seqs, array_agg(run_at) AS run_ats, max(lane) AS lanes,
           array_agg(address) FILTER (WHERE key = '') AS ready,
           array_agg(address) FILTER (WHERE key <> '') AS keyed,
           array_agg(seq) FILTER (WHERE key = '' AND rooms = '{}' AND NOT is_plain) AS keyless
    INTO v_jobs FROM unnest(p_jobs);
    IF v_jobs.ready IS NOT NULL THEN
        v_ready := _take_ready(p_request, v_jobs.ready);
    END IF;
    IF v_jobs.keyed IS NOT NULL THEN
        v_keyed := _take_keyed(p_request, v_jobs.keyed);
    END IF;
    IF cardinality(v_ready.seqs || v_keyed.seqs) < cardinality(p_jobs) THEN
        o_missed := ARRAY(
            SELECT unnest(v_jobs.seqs) EXCEPT SELECT unnest(v_ready.seqs || v_keyed.seqs));
    END IF;
    io_claims.keyless := io_claims.keyless || v_jobs.keyless;
    io_claims := _with_jobs(io_claims, v_jobs.seqs, v_jobs.run_ats, (
        v_ready.seqs || v_keyed.seqs, v_ready.bytes + v_keyed.bytes,
        v_ready.has_history OR v_keyed.has_history)::taken);
    o_lanes := v_jobs.lanes;
END $$;

-- The open lanes in order, up to an edge after `p_width` of them. Parks those that wait for a rate.
CREATE FUNCTION _open_lanes(
    p_request request, p_fronts front[], p_gates gate_set, p_uncounted bigint[], p_width integer,
    OUT o_lanes lane[], OUT o_all_plain boolean, OUT o_retry_at float8
) LANGUAGE plpgsql AS $$
DECLARE
    v_keys integer := _share(p_width, greatest(p_gates.keyed_pairs, 1));
    v_waiting lane[];
    v_edge lane;
BEGIN
    SELECT array_agg(l ORDER BY rank, run_at, seq) FILTER (WHERE jobs > 0 OR is_edge),
           array_agg(l) FILTER (WHERE jobs <= 0 AND head IS NOT NULL),
           bool_and(is_plain) FILTER (WHERE jobs > 0 OR is_edge) IS NOT FALSE,
           min(_retry_at(p_request.now, shut_until)) FILTER (WHERE jobs <= 0)
    INTO o_lanes, v_waiting, o_all_plain, o_retry_at
    FROM _lanes(p_request.ns, p_request.now, p_fronts, p_gates.gates, p_gates.keyed_tasks,
                p_uncounted, v_keys) l;
    IF v_waiting IS NOT NULL THEN
        PERFORM _park(v_waiting);
    END IF;
    IF cardinality(o_lanes) > p_width THEN
        v_edge := o_lanes[p_width + 1];
        v_edge.is_edge := true;
        o_lanes := o_lanes[:p_width] || v_edge;
    END IF;
END $$;

-- The gates that concern these fronts, which are of one queue.
CREATE FUNCTION _gates_at(p_fronts front[], p_gates gate[])
RETURNS gate_set LANGUAGE plpgsql AS $$
DECLARE
    v_set gate_set;
BEGIN
    SELECT coalesce(array_agg(g), '{}'),
           ARRAY(SELECT unnest(tasks) FROM unnest(p_gates) WHERE keyed),
           (SELECT count(*) FROM unnest(p_fronts) WHERE has_keys AND rank < _last_rank()),
           bool_or(concurrency IS NOT NULL OR key_caps <> '{}' OR rate IS NOT NULL),
           bool_or(keyed AND (concurrency IS NOT NULL OR key_caps <> '{}')),
           bool_or(rate IS NOT NULL)
    INTO v_set FROM unnest(p_gates) g
    WHERE queue = p_fronts[1].queue OR tasks && ARRAY(SELECT task FROM unnest(p_fronts));
    RETURN v_set;
END $$;

-- Goes on with the plain jobs alone, once no other lane is open.
CREATE FUNCTION _claim_ungated(
    p_request request, p_fronts front[], p_claims claims, p_retry_at float8
) RETURNS claims LANGUAGE plpgsql AS $$
BEGIN
    p_claims.retry_at := least(p_claims.retry_at, p_retry_at);
    p_fronts := ARRAY(SELECT f FROM unnest(p_fronts) f WHERE is_plain);
    IF p_fronts = '{}' THEN
        RETURN p_claims;
    END IF;
    RETURN _claim_plain(p_request, p_fronts, p_claims);
END $$;

-- Claims from one queue, whose pairs begin at `p_fronts`.
--
-- Claims through caps take turns, under one lock for the namespace that lasts until the commit. If
-- there are plain jobs too, a first look of no width keeps them from taking turns while all the
-- gates are shut.
CREATE FUNCTION _claim_gated(
    p_request request, p_fronts front[], p_all_gates gate[], p_claims claims, p_looks_first boolean
) RETURNS claims LANGUAGE plpgsql AS $$
DECLARE
    v_gates gate_set := _gates_at(p_fronts, p_all_gates);
    v_width integer;
    v_wanted integer;
    v_skipped bigint[] := '{}';
    v_open record;
    v_choice record;
    v_last candidate;
    v_took record;
BEGIN
    IF v_gates.caps_keys AND v_gates.keyed_pairs > 0 THEN
        p_claims.retry_at := least(p_claims.retry_at, _retry_at(p_request.now, NULL));
    END IF;
    IF v_gates.has_caps AND NOT p_claims.locks_gates THEN
        IF p_looks_first THEN
            v_open := _open_lanes(p_request, p_fronts, v_gates, p_claims.keyless, 0);
            IF v_open.o_all_plain THEN
                RETURN _claim_ungated(p_request, p_fronts, p_claims, v_open.o_retry_at);
            END IF;
        END IF;
        PERFORM pg_advisory_xact_lock(hashtextextended('gates', p_request.ns));
        p_claims.locks_gates := true;
    END IF;
    LOOP
        p_request.now := _clock(p_request.clock);
        v_wanted := 1 + CASE WHEN cardinality(p_claims.seqs) < p_request.free THEN p_request.free
                             ELSE p_request.count END - cardinality(p_claims.seqs);
        v_width := coalesce(v_width, v_wanted);
        v_open := _open_lanes(p_request, p_fronts, v_gates, p_claims.keyless, v_width);
        IF v_open.o_all_plain THEN
            RETURN _claim_ungated(p_request, p_fronts, p_claims, v_open.o_retry_at);
        END IF;

        v_choice := _choose(p_request, p_claims, v_open.o_lanes, cardinality(v_gates.gates),
                            _share(v_wanted, cardinality(v_open.o_lanes)), v_skipped);
        p_claims.retry_at := least(p_claims.retry_at, v_open.o_retry_at, v_choice.o_retry_at);
        v_took := _take_chosen(p_request, v_choice.o_jobs, p_claims);
        p_claims := v_took.io_claims;
        IF v_gates.has_rates THEN
            PERFORM _spend(p_request.ns, p_request.now, v_gates.gates, v_choice.o_jobs);
        END IF;
        IF v_gates.keyed_pairs > 0 THEN
            v_last := v_choice.o_last;
            PERFORM _advance_heads(ARRAY(
                SELECT head FROM unnest(v_open.o_lanes) WHERE head IS NOT NULL AND NOT is_edge
                AND (rank, run_at, seq) <= (v_last.rank, v_last.run_at, v_last.seq) IS NOT FALSE));
        END IF;

        IF v_took.o_missed IS NULL AND v_choice.o_stop IN ('full', 'no jobs') THEN
            p_claims.more := v_choice.o_stop = 'full';
            RETURN p_claims;
        END IF;
        v_skipped := v_skipped || v_took.o_missed;
        v_width := CASE WHEN v_choice.o_stop = 'edge' THEN least(4 * v_width, 1 << 20)
                        ELSE 2 * v_took.o_lanes END;
        p_fronts := _fronts_past(p_fronts, NULL)
            || ARRAY(SELECT f FROM unnest(p_fronts) f WHERE has_keys);
    END LOOP;
END $$;
