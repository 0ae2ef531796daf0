SELECT
    {period} AS period, coalesce(sum(missing), 0) AS missing_tokens,
    coalesce(sum(routed), 0) / (coalesce(sum(routed), 0) + missing_tokens) AS coverage
FROM (SELECT *, minute AS captured_at FROM internal.tallied($run{filters}))
WHERE period NOTNULL
GROUP BY period
HAVING sum(routed) > 0 OR missing_tokens > 0
ORDER BY period
