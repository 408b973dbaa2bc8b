-- Quota: what a team's live tasks may ask for in one band, and the counters that all teams share.
-- A task counts against it in full until it has exited, evicted or not.
--
-- A commit carries its quotas as one map, from "team/band" to what is free of each limit.

CREATE FUNCTION is_granted(bands text[], priority int) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN coalesce(band_of(priority) = ANY (bands), NOT is_production(priority));

-- The part of a priority that counts only within the team, which has no grant for its band.
CREATE FUNCTION get_priority_boost(team_name text, priority int) RETURNS int LANGUAGE sql STABLE
RETURN CASE WHEN priority % 100 = 0 OR is_production(priority) OR EXISTS (
    SELECT FROM team WHERE name = team_name AND band_of(priority) = ANY (priority_bands)
) THEN 0 ELSE priority % 100 END;

CREATE FUNCTION quota_key(team text, priority int) RETURNS text LANGUAGE sql IMMUTABLE
RETURN team || '/' || band_of(priority);

CREATE FUNCTION demand_of(cpu_millis bigint, memory_bytes bigint, asks jsonb) RETURNS jsonb
LANGUAGE sql STABLE
RETURN jsonb_build_object('cpu', cpu_millis, 'memory', memory_bytes) || coalesce(asks, '{}');

CREATE FUNCTION pooled_counters() RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT jsonb_object_keys(limits) FROM quota WHERE team = '*');
END $$;

-- Null if no quota concerns these jobs.
CREATE FUNCTION lock_quotas(job_ids bigint[]) RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM quota) THEN
        RETURN NULL;
    END IF;
    RETURN (
        SELECT jsonb_object_agg(team || '/' || band, free) FROM (
            SELECT * FROM quota WHERE team = ANY (ARRAY(
                SELECT unnest(ARRAY[team, CASE WHEN asks IS NOT NULL THEN '*' END])
                FROM job WHERE id = ANY (job_ids)
            ))
            ORDER BY team, band FOR NO KEY UPDATE
        ) AS locked
    );
END $$;

-- Null if nothing that such a task asks for is limited.
CREATE FUNCTION tasks_allowed(quotas jsonb, key text, demand jsonb) RETURNS bigint
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (
        SELECT min(free.value::bigint / (demand -> free.key)::bigint)
        FROM unnest(ARRAY[key, '*/*']) AS scope, jsonb_each(quotas -> scope) AS free
    );
END $$;

CREATE FUNCTION draw_on(free jsonb, demand jsonb, tasks bigint) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (
        SELECT jsonb_object_agg(key, value::bigint - tasks * coalesce((demand -> key)::bigint, 0))
        FROM jsonb_each(free)
    );
END $$;

CREATE FUNCTION charge_quotas(quotas jsonb, key text, demand jsonb, tasks bigint) RETURNS jsonb
LANGUAGE sql STABLE
RETURN quotas || jsonb_strip_nulls(jsonb_build_object(
    key, draw_on(quotas -> key, demand, tasks), '*/*', draw_on(quotas -> '*/*', demand, tasks)
));

CREATE FUNCTION store_quotas(quotas jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE quota SET free = given.value, shrank = shrank AND given.value @? '$.* ? (@ < 0)'
    FROM jsonb_each(quotas) AS given WHERE team || '/' || band = given.key AND free <> given.value;
END $$;

-- Charges the quotas for these placements, or with a sign of -1 refunds them. An alloc has paid for
-- its guests.
CREATE FUNCTION tally_quotas(quotas jsonb, placements placement[], sign int) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    alike record;
BEGIN
    FOR alike IN
        SELECT quota_key(team, live.priority) AS key, count(*) AS tasks,
               demand_of(live.cpu_millis, live.memory_bytes, live.asks) AS demand
        FROM unnest(placements) AS live JOIN job ON job.id = live.job_id
        WHERE alloc_id IS NULL GROUP BY key, live.cpu_millis, live.memory_bytes, live.asks
    LOOP
        quotas := charge_quotas(quotas, alike.key, alike.demand, sign * alike.tasks);
    END LOOP;
    RETURN quotas;
END $$;

-- Sets some limits of one quota, and removes those that are null.
CREATE FUNCTION set_quota(owner text, band_name text, changes jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    key text := owner || '/' || band_name;
    concerned bigint[];
    new_limits jsonb;
    new_free jsonb;
BEGIN
    -- No commit that has seen no row here may be under way, for a job old or new.
    IF owner = '*' THEN
        PERFORM lock_all_teams();
    ELSE
        PERFORM lock_teams(ARRAY[owner]);
    END IF;
    concerned := ARRAY(
        SELECT id FROM job WHERE ended_at IS NULL AND (team = owner OR owner = '*')
        ORDER BY id FOR NO KEY UPDATE
    );
    PERFORM end_reservations(concerned);  -- those that still qualify are soon made again
    DELETE FROM quota WHERE (team, band) = (owner, band_name) RETURNING limits INTO new_limits;
    new_limits := jsonb_strip_nulls(coalesce(new_limits, '{}') || changes);
    IF new_limits <> '{}' THEN
        new_free := tally_quotas(
            jsonb_build_object(key, new_limits),
            ARRAY(SELECT placement FROM placement WHERE job_id = ANY (concerned)), 1
        ) -> key;
        INSERT INTO quota
        VALUES (owner, band_name, new_limits, new_free, new_free @? '$.* ? (@ < 0)');
    END IF;
    -- What a job needs of a machine depends on which counters are the cell's.
    PERFORM log_change(
        ARRAY(SELECT id FROM job WHERE id = ANY (concerned) AND asks IS NOT NULL), '{}',
        rules => true
    ), pg_notify('cellsched_work', '');
END $$;

-- Null arguments change nothing.
CREATE FUNCTION set_team(owner text, new_weight float8, granted text, revoked text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    holders bigint[] := ARRAY(
        SELECT id FROM reservation JOIN job ON id = job_id
        WHERE team = owner AND band_of(priority) = revoked
    );
BEGIN
    PERFORM lock_jobs(holders), end_reservations(holders);
    INSERT INTO team (name) VALUES (owner) ON CONFLICT DO NOTHING;
    UPDATE team
    SET weight = coalesce(new_weight, weight), changed_at = now(),
        bands = ARRAY(SELECT unnest(bands || granted) EXCEPT VALUES (revoked), (NULL)),
        priority_bands
            = ARRAY(SELECT unnest(priority_bands || granted) EXCEPT VALUES (revoked), (NULL))
    WHERE name = owner;
    PERFORM log_change('{}', '{}', rules => true), pg_notify('cellsched_work', '');
END $$;
