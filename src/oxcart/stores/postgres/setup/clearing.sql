-- Functions and their types hold no data, so each upgrade replaces them all.

DO $$
DECLARE
    v_functions text := (
        SELECT string_agg(oid::regprocedure::text, ', ') FROM pg_proc
        WHERE pronamespace = 'oxcart'::regnamespace);
    v_types text := (
        SELECT string_agg(t.oid::regtype::text, ', ')
        FROM pg_type t LEFT JOIN pg_class c ON c.oid = typrelid
        WHERE typnamespace = 'oxcart'::regnamespace AND (typtype = 'e' OR relkind = 'c'));
BEGIN
    IF v_functions IS NOT NULL THEN
        EXECUTE format('DROP FUNCTION %s; DROP TYPE %s', v_functions, v_types);
    END IF;
END $$;
