-- The page is chosen by a few light columns, and only its own rows are then filled in.
WITH matching AS {materialized} (
    FROM (
        {candidates}
    )
    JOIN (SELECT request_id, count(*) AS expert_tokens, min(position) AS first_use FROM internal.filtered_routing($run, layer := $layer{filters}) WHERE $expert IN experts AND token_id IS NOT DISTINCT FROM coalesce($token_id, token_id) GROUP BY ALL) USING (request_id)
    WHERE true
        AND request_id IN (SELECT request_id FROM internal.ranges WHERE run = $run AND missing > 0 AND step = $gap_step)
        AND request_id IN (SELECT request_id FROM internal.segments WHERE run = $run AND source = $source)
),
page AS MATERIALIZED (
    SELECT COLUMNS('^(request_id|expert_tokens|first_use)$') FROM matching ORDER BY {order} LIMIT $limit OFFSET $offset
),
filled AS MATERIALIZED (
    SELECT *, CASE WHEN isfinite(annotations['reward']) THEN annotations['reward'] END AS reward
    FROM page JOIN (FROM internal.requests WHERE run = $run) USING (request_id)
)
SELECT
    request_id, step, tokens, routed_tokens, missing_tokens, segments, reward, labels, finish_reason,
    (SELECT count(*) FROM matching) AS matches,
    CASE
        WHEN (CASE WHEN joined THEN len(routelake_conflict(run, request_id)) > 0 END) THEN 'conflict'
        WHEN complete THEN 'complete'
        ELSE 'open'
    END AS status,
    COLUMNS('^(captured_at|group_id|episode|expert_tokens|first_use)$'),
    CASE WHEN reward IS NULL THEN annotations['reward']::VARCHAR END AS not_finite
FROM filled
ORDER BY {order}
