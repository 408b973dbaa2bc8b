-- Statements are planned afresh for each call, since a plan cached while a table was nearly empty
-- is ruinous once it is full. For the functions here, planning would take longer than running. So
-- they keep one plan, which is good at any size: they name by id every row that they join, and
-- these settings leave the planner only index scans and hash joins.

DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY[
        'lock_jobs', 'lock_machines', 'log_change', 'end_reservations', 'unreserved',
        'unpack_claims', 'examine_claims', 'record_transactions', 'write_placements',
        'choose_ports', 'fate_of_held', 'chores_due', 'take_turn', 'is_dependency_needed',
        'lock_teams'
    ] LOOP
        EXECUTE format(
            'ALTER FUNCTION %I SET plan_cache_mode = force_generic_plan SET jit = off'
            ' SET enable_seqscan = off SET enable_nestloop = off SET enable_mergejoin = off', name
        );
    END LOOP;
    -- These find each row by its whole key. The steps that they call plan afresh.
    ALTER FUNCTION submit_jobs
        SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off;
    ALTER FUNCTION held_after SET jit = off SET enable_seqscan = off;
    ALTER FUNCTION queue_successors
        SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off;
    FOREACH name IN ARRAY ARRAY['stop_jobs', 'update_service', 'unschedule'] LOOP
        EXECUTE format(
            'ALTER FUNCTION %I SET plan_cache_mode = force_custom_plan SET enable_seqscan = on',
            name
        );
    END LOOP;

    -- These read no table at all.
    FOR name IN
        SELECT proname FROM pg_proc JOIN pg_language ON pg_language.oid = prolang
        WHERE pronamespace = 'cellsched'::regnamespace AND provolatile = 'i' AND lanname = 'plpgsql'
    LOOP
        EXECUTE format('ALTER FUNCTION %I SET plan_cache_mode = force_generic_plan', name);
    END LOOP;
END $$;
