-- The queries of query/computed_load.py. Each gives the load by `part`, or as one part unless it is to be `$split`.

-- From the rollups, by step. Load without a step is cut into stretches of `$minutes`, which are numbered below 0.
SELECT
    if($split, coalesce(step, epoch(captured_at)::BIGINT // 60 // $minutes - (1::BIGINT << 40)), 0) AS part,
    layer, expert, sum(tokens)::BIGINT
FROM filtered_load(
    $run, first_step := $first_step, last_step := $last_step, phase := $phase, cached := false,
    labels := map_from_entries([(pair[1], pair[2]) FOR pair IN $labels::VARCHAR[][]]),
    source := $source, policy_version := $policy_version, since := $since, until := $until
)
WHERE $steps IS NULL OR list_bool_or([step BETWEEN bounds[1] AND bounds[2] FOR bounds IN $steps::BIGINT[][]])
GROUP BY ALL;

-- From the token files, in up to 8 lots of requests. The samples of one prompt share a lot.
WITH lots AS (
    SELECT request_id, (dense_rank() OVER (ORDER BY md5(coalesce(group_id, request_id))) - 1) % 8 AS lot
    FROM internal.requests
    WHERE run = $run
        AND ($request_ids IS NULL OR list_contains($request_ids::VARCHAR[], request_id))
        AND ($prefix IS NULL OR starts_with(request_id, $prefix))
)
SELECT if($split, lot, 0) AS part, layer, expert, count(*)
FROM (
    SELECT lot, layer, unnest(experts) AS expert
    FROM internal.filtered_routing(
        $run, first_step := $first_step, last_step := $last_step, phase := $phase, cached := false,
        labels := map_from_entries([(pair[1], pair[2]) FOR pair IN $labels::VARCHAR[][]]),
        source := $source, policy_version := $policy_version, since := $since, until := $until
    )
    JOIN lots USING (request_id)
    WHERE ($steps IS NULL OR list_bool_or([step BETWEEN bounds[1] AND bounds[2] FOR bounds IN $steps::BIGINT[][]]))
        AND ($request_ids IS NULL OR list_contains($request_ids::VARCHAR[], request_id))
        AND ($prefix IS NULL OR starts_with(request_id, $prefix))
)
GROUP BY ALL;

-- The length of a stretch, so that there are about 64.
SELECT coalesce(epoch(max(captured_at) - min(captured_at))::BIGINT // 60 // 64, 0) + 1
FROM internal.filtered('internal.cells', $run, since := $since, until := $until)
WHERE step IS NULL;
