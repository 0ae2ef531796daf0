WITH counted AS (
    SELECT count(*) AS requests, min(step) AS first_step, max(step) AS last_step
    FROM requests
    WHERE run = $run
        AND step >= $first_step
        AND step <= $last_step
        AND labels[$label] = $value
),
covered AS (
    SELECT coalesce(sum(routed), 0) AS routed_tokens, coalesce(sum(missing), 0) AS missing_tokens
    FROM internal.ranges
    WHERE run = $run
        AND step >= $first_step
        AND step <= $last_step
        AND labels[$label] = $value
        AND phase = $phase
)
FROM counted, covered
