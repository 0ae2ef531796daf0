-- The filters that the macros share. query/connection.py spells out their names. An argument hides a column of the same
-- name, so inside a macro such columns are qualified.

-- The name of the view to read, once the arguments have passed query/functions.py. A macro that takes its source from
-- here fails while it is planned, and is not bound when it is created.
CREATE MACRO internal.checked(arguments, source, without_rollups := NULL) AS
CASE
    WHEN (routelake_check(to_json(arguments)) ->> 'problem') IS NOT NULL
        THEN error(routelake_check(to_json(arguments)) ->> 'problem')
    WHEN (routelake_check(to_json(arguments)) ->> 'rolled_up')::BOOLEAN THEN source
    ELSE coalesce(without_rollups, source)
END;

CREATE MACRO internal.label_names(labels) AS map_keys(labels::MAP(VARCHAR, VARCHAR));

CREATE MACRO internal.filtered(name, run, $load_filters) AS TABLE
FROM query_table(name) AS t
WHERE t.run = run
    AND (first_step IS NULL OR t.step >= first_step)
    AND (last_step IS NULL OR t.step <= last_step)
    AND (phase IS NULL OR t.phase = phase)
    AND (labels IS NULL OR list_has_all(map_entries(t.labels), map_entries(labels::MAP(VARCHAR, VARCHAR))))
    AND (cached IS NULL OR t.cached = cached)
    AND (source IS NULL OR t.source = source)
    AND (policy_version IS NULL OR t.policy_version = policy_version)
    AND (since IS NULL OR t.captured_at >= since::TIMESTAMPTZ)
    AND (until IS NULL OR t.captured_at < until::TIMESTAMPTZ);

-- The same filters for the functions of query/load_functions.py.
CREATE MACRO internal.cell_filters($load_filters) AS
to_json({
    'first_step': first_step::DOUBLE, 'last_step': last_step::DOUBLE, 'phase': phase::VARCHAR,
    'labels': labels::MAP(VARCHAR, VARCHAR), 'cached': cached::BOOLEAN, 'source': source::VARCHAR,
    'policy_version': policy_version::BIGINT, 'since': epoch_us(since::TIMESTAMPTZ), 'until': epoch_us(until::TIMESTAMPTZ)
})::VARCHAR;

-- `expert_load` from the token files, with every label.
CREATE VIEW internal.scanned_load WITH (DEFER_BINDING) AS
WITH counts AS (
    SELECT run, step, policy_version, phase, cached, labels, source, captured_at, layer, attempt, expert, count(*) AS tokens
    FROM (SELECT *, unnest(experts) AS expert FROM token_routing)
    GROUP BY ALL
),
cells AS (SELECT * EXCLUDE (expert, tokens), map(list(expert), list(tokens)) AS tokens FROM counts GROUP BY ALL)
SELECT cells.* EXCLUDE (tokens, attempt), expert, coalesce(tokens[expert], 0) AS tokens, attempt
FROM cells
JOIN (SELECT run, unnest(range(num_experts))::INTEGER AS expert FROM internal.runs) USING (run);

CREATE MACRO filtered_load(run, $load_filters) AS TABLE
FROM internal.filtered(
    internal.checked(
        {'run': run, 'phase': phase, 'labels': internal.label_names(labels)}, 'expert_load', 'internal.scanned_load'
    ),
    run, $same_load_filters
);

-- Rows to sum, of tokens and, where `phase` is NULL, of requests. A phase leaves all requests in.
CREATE MACRO internal.tallied(
    run, first_step := NULL, last_step := NULL, phase := NULL, labels := NULL, since := NULL, until := NULL
) AS TABLE
SELECT step, t.phase, minute, requests, tokens, routed, missing, rewards, reward
FROM query_table(internal.checked(
    {'run': run, 'phase': phase, 'labels': internal.label_names(labels)}, 'internal.tallies', 'internal.request_tallies'
)) AS t
WHERE t.run = run
    AND (first_step IS NULL OR t.step >= first_step)
    AND (last_step IS NULL OR t.step <= last_step)
    AND coalesce(t.phase = phase, true)
    AND (since IS NULL OR t.minute >= since::TIMESTAMPTZ)
    AND (until IS NULL OR t.minute < until::TIMESTAMPTZ)
    AND (labels IS NULL OR list_has_all(map_entries(t.labels), map_entries(labels::MAP(VARCHAR, VARCHAR))));

CREATE MACRO internal.filtered_routing(run, $scan_filters) AS TABLE
FROM internal.filtered(
    internal.checked({'run': run, 'phase': phase, 'layer': layer}, 'token_routing'), run, $same_load_filters
) AS t
WHERE layer IS NULL OR t.layer = layer;
