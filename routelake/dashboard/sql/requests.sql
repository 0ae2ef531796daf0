SELECT
    request_id, step, tokens, routed_tokens, missing_tokens, segments,
    annotations['reward'] AS reward, labels, finish_reason, count(*) OVER () AS matches
FROM internal.requests
WHERE run = $run
    AND contains(request_id, $search)
    AND step >= $first_step
    AND step <= $last_step
    AND missing_tokens >= $min_missing
    AND request_id IN (SELECT request_id FROM internal.ranges WHERE run = $run AND missing > 0 AND step = $gap_step)
ORDER BY step DESC, captured_at DESC, request_id
LIMIT 200
