SELECT
    request_id, step, captured_at, group_id, episode, segments, tokens, missing_tokens,
    CASE WHEN isfinite(annotations['reward']) THEN annotations['reward'] END AS reward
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
    AND reward >= $min_reward
    AND reward <= $max_reward
    AND tokens >= $min_tokens
    AND tokens <= $max_tokens
    AND missing_tokens >= $min_missing
    AND missing_tokens > 0 AND (step = $gap_step OR joined)
    AND (joined OR $status <> 'conflict')
    AND $status = CASE WHEN request_id IN (SELECT unnest(routelake_watched_conflicts($run)).request_id) THEN 'conflict' WHEN complete THEN 'complete' ELSE 'open' END
    AND $all_conflicts AND CASE WHEN joined THEN len(routelake_conflict(run, request_id)) > 0 END
