-- The queries of query/placement.py: from the rollups, and from the token files where requests are named.

SELECT layer, expert, sum(tokens)
FROM filtered_load(
    $run, first_step := $first_step, last_step := $last_step, phase := $phase, cached := false,
    labels := map_from_entries([(pair[1], pair[2]) FOR pair IN $labels::VARCHAR[][]]),
    source := $source, policy_version := $policy_version, since := $since, until := $until
)
WHERE $steps IS NULL OR list_bool_or([step BETWEEN bounds[1] AND bounds[2] FOR bounds IN $steps::BIGINT[][]])
GROUP BY ALL;

SELECT layer, expert, count(*)
FROM (
    SELECT layer, unnest(experts) AS expert
    FROM internal.filtered_routing(
        $run, first_step := $first_step, last_step := $last_step, phase := $phase, cached := false,
        labels := map_from_entries([(pair[1], pair[2]) FOR pair IN $labels::VARCHAR[][]]),
        source := $source, policy_version := $policy_version, since := $since, until := $until
    )
    WHERE ($steps IS NULL OR list_bool_or([step BETWEEN bounds[1] AND bounds[2] FOR bounds IN $steps::BIGINT[][]]))
        AND ($request_ids IS NULL OR list_contains($request_ids::VARCHAR[], request_id))
        AND ($prefix IS NULL OR starts_with(request_id, $prefix))
)
GROUP BY ALL;
