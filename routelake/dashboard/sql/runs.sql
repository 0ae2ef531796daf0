SELECT run, model, requests, tokens, routed_tokens, totals.* EXCLUDE (run), finished
FROM runs
LEFT JOIN (
    SELECT
        run, sum(missing_tokens) AS missing_tokens,
        sum(routed_tokens) / nullif(sum(routed_tokens + missing_tokens), 0) AS coverage,
        count(step) AS steps, max(step) AS last_step, arg_max(mean_reward, coalesce(step, -1)) AS mean_reward,
        max(captured_at) AS captured_at
    FROM steps
    GROUP BY run
) AS totals USING (run)
ORDER BY run
