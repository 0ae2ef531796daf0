-- What is wrong now, since when, and where to look.

CREATE VIEW internal.missing_routing WITH (DEFER_BINDING) AS
SELECT
    run, 'missing_routing' AS kind, step, missing_tokens::DOUBLE AS value,
    format('{:,} tokens ({:.2f}%) have no routing', missing_tokens, 100 * (1 - coverage)) AS message, step AS last_step
FROM steps
WHERE missing_tokens > 0;

CREATE VIEW internal.stuck_rows WITH (DEFER_BINDING) AS
SELECT
    run, 'stuck_rows' AS kind, min(step) AS step, sum(stuck)::DOUBLE AS value,
    format(
        'the capture{} was stuck on one row in {:,} segment{}, whose stuck rows are stored as missing',
        coalesce(' of ' || source, ''), value::BIGINT, if(value = 1, '', 's')
    ) AS message,
    max(step) AS last_step, min(first) AS since, arg_max(stuck_request, last) AS request_id, source
FROM internal.arrivals
WHERE stuck > 0
GROUP BY run, source;

CREATE VIEW internal.conflict_alerts WITH (DEFER_BINDING) AS
SELECT
    run, 'conflict' AS kind, step, start::DOUBLE AS value,
    format('the segments of request {} disagree {}', request_id, found.message) AS message, step AS last_step, request_id
FROM (SELECT run, unnest(routelake_watched_conflicts(run), recursive := true) FROM internal.totals) AS found;

-- A `stretch` is what arrived between two moments at which the job wrote its highest step so far. Stragglers make short
-- stretches. A restart writes much of a step again in one, or goes far back, or to a step that retention has dropped.
-- A slow writer does not count while it goes forward from where the job was when it began.
CREATE VIEW internal.backward_steps WITH (DEFER_BINDING) AS
WITH ordered AS (
    SELECT
        run, writer, step, segments, first, source, row_number() OVER by_time AS place, max(step) OVER by_time AS highest,
        sum(segments) OVER (PARTITION BY run, step ORDER BY first ROWS UNBOUNDED PRECEDING) - segments AS earlier
    FROM internal.arrivals
    WHERE step NOTNULL
    WINDOW by_time AS (PARTITION BY run ORDER BY first, step ROWS UNBOUNDED PRECEDING)
),
behind AS (
    SELECT *, place - row_number() OVER (PARTITION BY run ORDER BY place) AS stretch
    FROM (
        SELECT *, greatest(max(step) OVER own, min(highest) OVER own) AS reached
        FROM ordered
        WINDOW own AS (PARTITION BY run, writer ORDER BY place)
    )
    WHERE step < highest
),
repeated AS (
    SELECT
        run, stretch, step, highest, min(first) AS since, arg_min(source, first) AS source,
        sum(segments) AS again, min(earlier) AS before, highest - step AS distance
    FROM behind
    WHERE step < reached
    GROUP BY run, stretch, step, highest
)
SELECT
    run, 'steps_went_back' AS kind, min(step) AS step, max(distance)::DOUBLE AS value,
    format(
        'steps went back from {0} to {1} without a rewind, so they count twice. Before a restarted job writes, '
        || 'run: routelake rewind LAKE --run {2} --step {1}',
        highest, min(step), if(regexp_full_match(run, '[\w./@=+-]+'), run, '''' || replace(run, '''', '''"''"''') || '''')
    ) AS message,
    highest AS last_step, min(since) AS since, arg_min(source, since) AS source
FROM repeated LEFT JOIN (SELECT run, max(step) AS last_expired FROM internal.expired_steps GROUP BY run) USING (run)
WHERE before > 0 AND (distance >= 10 OR 2 * again >= before AND (again > 1 OR distance > 1)) OR step <= last_expired
GROUP BY run, highest;

-- The median of the last three steps against that of the first five finite ones. NaN counts as infinite.
CREATE VIEW internal.rising_mismatch WITH (DEFER_BINDING) AS
WITH histories AS (
    SELECT
        run, name AS metric, max(step) AS last_step, list((step, value)) AS history,
        list_sort(arg_max(value, step, 3))[2] AS recent,
        list_median((arg_min(value, step, 5) FILTER (isfinite(value)))[:count(*) - 3]) AS at_first
    FROM (SELECT * REPLACE (least(value, 'inf') AS value) FROM internal.metrics WHERE value NOTNULL)
    WHERE starts_with(name, 'routelake/router_mismatch') OR name = 'routelake/k3_kl'
    GROUP BY run, name
    HAVING count(*) > 3
),
rising AS (
    SELECT
        *, if(metric = 'routelake/k3_kl', greatest(2 * at_first, 1e-3), greatest(1.5 * at_first, at_first + 0.01)) AS bound,
        coalesce(list_max([each[1] FOR each IN history IF each[2] <= bound AND each[1] < last_step]), -1) AS last_healthy
    FROM histories
    WHERE recent > bound
)
SELECT
    run, 'rising_mismatch' AS kind, list_min([each[1] FOR each IN history IF each[1] > last_healthy]) AS step,
    try_cast(split_part(metric, '/', 3) AS INTEGER) AS layer, recent AS value,
    format('{} has risen from {:.3g} to {:.3g}', metric, at_first, recent) AS message, last_step, metric
FROM rising;

-- A writer of the current attempt that was not closed, and that no later writer of its source has replaced. While the
-- trainer has its turn every writer is quiet, so one is silent only after three times its longest pause.
CREATE VIEW internal.silent_writers WITH (DEFER_BINDING) AS
WITH writers AS (
    SELECT
        run, writer, any_value(source) AS source, max(attempt) AS attempt, max(step) AS step,
        min(first) AS began, max(last) AS since, coalesce(max(pause), 0) AS pause
    FROM (SELECT *, epoch(first) - epoch(lag(last) OVER (PARTITION BY run, writer ORDER BY first)) AS pause FROM internal.arrivals)
    GROUP BY run, writer
    QUALIFY since >= max(began) OVER (PARTITION BY run, any_value(source))
)
SELECT
    run, 'silent_writer' AS kind, step, epoch(now()) - epoch(since) AS value,
    format('writer {} was not closed, and has sent nothing for {}', coalesce(source, writer), internal.spell(value)) AS message,
    step AS last_step, since, source, writer
FROM writers JOIN internal.open_writers USING (run, writer) JOIN internal.runs USING (run, attempt)
WHERE NOT finished AND value > greatest(600, 3 * pause);

CREATE VIEW internal.upkeep_alerts WITH (DEFER_BINDING) AS
SELECT
    run, 'upkeep_overdue' AS kind, epoch(now()) - epoch(coalesce(succeeded_at, failed_at)) AS value,
    format(
        '{}: {}', coalesce('upkeep last succeeded ' || internal.spell(epoch(now()) - epoch(succeeded_at)) || ' ago', 'upkeep has never succeeded'),
        coalesce(error, 'see that routelake upkeep is running')
    ) AS message,
    coalesce(succeeded_at, failed_at) AS since
FROM main.upkeep
WHERE overdue;

CREATE VIEW alerts WITH (DEFER_BINDING) AS
SELECT
    run, kind, step, layer, expert, value, message,
    attempt, last_step, since, request_id, source, writer, metric
FROM (
    FROM internal.collapsing_layers
    UNION ALL BY NAME FROM internal.dead_experts
    UNION ALL BY NAME FROM internal.missing_routing
    UNION ALL BY NAME FROM internal.stuck_rows
    UNION ALL BY NAME FROM internal.conflict_alerts
    UNION ALL BY NAME FROM internal.backward_steps
    UNION ALL BY NAME FROM internal.rising_mismatch
    UNION ALL BY NAME FROM internal.silent_writers
    UNION ALL BY NAME FROM internal.upkeep_alerts
)
LEFT JOIN (SELECT run, attempt FROM internal.runs) USING (run);
