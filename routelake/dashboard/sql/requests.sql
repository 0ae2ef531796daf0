-- The page is chosen by a few light columns, and only its own rows are then filled in. Only the token files show a
-- conflict: they are read for the page, and for every request that matches if conflicts are what is asked for.
WITH matching AS NOT MATERIALIZED (
    FROM (
        SELECT request_id, step, captured_at, group_id, episode, annotations['reward'] AS reward, segments, tokens, missing_tokens
        FROM internal.requests
        WHERE run = $run
            AND contains(request_id, $search)
            AND step >= $first_step
            AND step <= $last_step
            AND captured_at >= $since::TIMESTAMPTZ
            AND captured_at < $until::TIMESTAMPTZ
            AND group_id = $group_id
            AND episode = $episode
            AND labels[$label] = $value
            AND isfinite(annotations['reward']) AND annotations['reward'] >= $min_reward
            AND isfinite(annotations['reward']) AND annotations['reward'] <= $max_reward
            AND tokens >= $min_tokens
            AND tokens <= $max_tokens
            AND missing_tokens >= $min_missing
            AND request_id IN (SELECT request_id FROM internal.ranges WHERE run = $run AND missing > 0 AND step = $gap_step)
            AND request_id IN (SELECT request_id FROM internal.segments WHERE run = $run AND source = $source)
            AND ($status = 'conflict' OR complete = ($status = 'complete') AND request_id NOT IN (SELECT unnest(routelake_watched_conflicts($run)).request_id))
            AND CASE WHEN $status <> 'conflict' THEN true WHEN joined THEN len(routelake_conflict(run, request_id)) > 0 END
    )
    JOIN (SELECT request_id, count(*) AS expert_tokens, min(position) AS first_use FROM internal.filtered_routing($run, layer := $layer{filters}) WHERE $expert IN experts AND token_id IS NOT DISTINCT FROM coalesce($token_id, token_id) GROUP BY ALL) USING (request_id)
),
page AS MATERIALIZED (
    SELECT COLUMNS('^(request_id|expert_tokens|first_use)$') FROM matching ORDER BY {order} LIMIT $limit OFFSET $offset
),
filled AS MATERIALIZED (
    SELECT *, annotations['reward'] AS reward FROM page JOIN (FROM internal.requests WHERE run = $run) USING (request_id)
)
SELECT
    request_id, step, tokens, routed_tokens, missing_tokens, segments, reward, labels, finish_reason,
    (SELECT count(*) FROM matching) AS matches,
    CASE
        WHEN (CASE WHEN joined THEN len(routelake_conflict(run, request_id)) > 0 END) THEN 'conflict'
        WHEN complete THEN 'complete'
        ELSE 'open'
    END AS status,
    COLUMNS('^(captured_at|group_id|episode|expert_tokens|first_use)$')
FROM filled
ORDER BY {order}
