SELECT
    {period} AS period, sum(tokens) FILTER (expert = $expert) AS expert_tokens,
    expert_tokens / sum(tokens) * count(DISTINCT expert) AS ratio
FROM filtered_load($run{filters})
WHERE layer = $layer AND period IS NOT NULL
GROUP BY period
ORDER BY period
