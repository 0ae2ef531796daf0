-- In the newest step that has arrived, or in the last ten minutes of a run that has no steps.
WITH sizes AS (
    SELECT run, false AS by_hour, step AS period, sum(tokens) AS picks, max(captured_at) AS captured_at
    FROM expert_load
    GROUP BY run, step
),
newest AS (
    SELECT run, max(period) FILTER (arrived) AS last_step, max(captured_at) AS last_capture
    FROM internal.with_arrival('sizes')
    GROUP BY run
),
load AS (
    SELECT run, layer, expert, sum(tokens) AS tokens, sum(tokens) / avg(sum(tokens)) OVER (PARTITION BY run, layer) AS ratio
    FROM expert_load JOIN newest USING (run)
    WHERE coalesce(step = last_step, last_step IS NULL AND captured_at > last_capture - INTERVAL 10 MINUTES)
    GROUP BY run, layer, expert
)
SELECT
    run, layer, load_max_vio(tokens) AS max_vio, load_cv(tokens) AS cv, load_entropy(tokens) AS entropy,
    count(*) FILTER (tokens = 0) AS dead_experts, count(*) FILTER (ratio > 2) AS hot_experts
FROM load
GROUP BY ALL
ORDER BY ALL
