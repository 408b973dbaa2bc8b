-- The arithmetic of a machine's room. GPU devices ("gpu:0") and ports ("port:80") are counters like
-- any other, and "port:*" counts the ports that the cell chooses.

CREATE TYPE room AS (
    cpu_millis bigint, memory_bytes bigint,
    production_cpu_millis bigint, production_memory_bytes bigint, counters jsonb
);

-- What a machine has of a counter that it never declared.
CREATE FUNCTION implied_amount(name text) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN CASE WHEN name = 'port:*' THEN 5000 WHEN name LIKE 'port:%' THEN 1 ELSE 0 END;

CREATE FUNCTION amount(counters jsonb, name text) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN coalesce((counters ->> name)::bigint, implied_amount(name));

CREATE FUNCTION add_counters(free jsonb, change jsonb, times bigint) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN free || coalesce((
        SELECT jsonb_object_agg(key, amount(free, key) + times * value::bigint)
        FROM jsonb_each(change)
    ), '{}');
END $$;

CREATE FUNCTION add_room(free room, change room, times bigint) RETURNS room LANGUAGE sql IMMUTABLE
RETURN (
    (free).cpu_millis + times * (change).cpu_millis,
    (free).memory_bytes + times * (change).memory_bytes,
    (free).production_cpu_millis + times * (change).production_cpu_millis,
    (free).production_memory_bytes + times * (change).production_memory_bytes,
    CASE WHEN (change).counters IS NULL THEN (free).counters
         ELSE add_counters((free).counters, (change).counters, times) END
)::room;

CREATE FUNCTION has_counters(free jsonb, needed jsonb) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN NOT EXISTS (SELECT FROM jsonb_each(needed) WHERE amount(free, key) < value::bigint);
END $$;

CREATE FUNCTION suffices(free room, need room) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN (free).cpu_millis >= (need).cpu_millis AND (free).memory_bytes >= (need).memory_bytes
   AND ((need).production_cpu_millis = 0
        OR (free).production_cpu_millis >= (need).production_cpu_millis
           AND (free).production_memory_bytes >= (need).production_memory_bytes)
   AND ((need).counters IS NULL OR has_counters((free).counters, (need).counters));

-- The part of a request that counts as production: all or none. `charged` is 0 for a task that
-- holds no room of its own.
CREATE FUNCTION production_part(request bigint, priority int, charged bigint DEFAULT 1)
RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN CASE WHEN is_production(priority) AND charged > 0 THEN request ELSE 0 END;

CREATE FUNCTION room_of(cpu_millis bigint, memory_bytes bigint, priority int, holds jsonb)
RETURNS room LANGUAGE sql IMMUTABLE
RETURN (
    cpu_millis, memory_bytes,
    production_part(cpu_millis, priority), production_part(memory_bytes, priority), holds
)::room;

-- The counters that a task takes from its machine, given a bit for each of its devices.
CREATE FUNCTION holds_of(asks jsonb, gpus bigint, pooled text[]) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (asks - 'gpu' - pooled) || coalesce((
        SELECT jsonb_object_agg('gpu:' || device, least((asks -> 'gpu')::bigint, 1000))
        FROM generate_series(0, 62) AS device WHERE asks ? 'gpu' AND gpus >> device & 1 = 1
    ), '{}');
END $$;

-- Sets locked machines' sums from their placements. The hot paths add and subtract instead.
CREATE FUNCTION recount_machines(ids int[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF coalesce(cardinality(ids), 0) = 0 THEN
        RETURN;
    END IF;
    WITH counted AS (
        SELECT machine.id, sums.*, add_counters(counters, (
            SELECT jsonb_object_agg(key, total) FROM (
                SELECT key, sum(value::bigint) AS total FROM placement, jsonb_each(holds)
                WHERE machine_id = machine.id GROUP BY key
            ) AS held
        ), -1) AS free
        FROM machine, LATERAL (
            SELECT coalesce(sum(cpu_used_millis), 0), coalesce(sum(memory_used_bytes), 0),
                   coalesce(sum(production_part(cpu_millis, priority, cpu_used_millis)), 0),
                   coalesce(sum(production_part(memory_bytes, priority, cpu_used_millis)), 0)
            FROM placement WHERE machine_id = machine.id
        ) AS sums (cpu, memory, production_cpu, production_memory)
        WHERE machine.id = ANY (ids)
    )
    UPDATE machine
    SET cpu_used_millis = cpu, memory_used_bytes = memory, counters_free = free,
        cpu_production_millis = production_cpu, memory_production_bytes = production_memory,
        cpu_ceiling_millis = greatest(cpu_millis, cpu),
        memory_ceiling_bytes = greatest(memory_bytes, memory),
        shrank = shrank AND (
            production_cpu > cpu_millis OR production_memory > memory_bytes
            OR free @? '$.* ? (@ < 0)'
        )
    FROM counted WHERE machine.id = counted.id AND machine.id = ANY (ids);
END $$;

-- How much of what a job asks for by `name` a machine has in all.
CREATE FUNCTION get_capacity(counters jsonb, name text) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN CASE WHEN name = 'gpu' THEN 1000 * (
    SELECT count(*) FROM jsonb_object_keys(counters) AS device WHERE device LIKE 'gpu:%'
) ELSE amount(counters, name) END;
