SELECT
    coalesce(sum(requests), 0) AS requests,
    min(step) FILTER (requests > 0) AS first_step, max(step) FILTER (requests > 0) AS last_step,
    coalesce(sum(routed), 0) AS routed_tokens, coalesce(sum(missing), 0) AS missing_tokens
FROM internal.tallied($run{filters})
