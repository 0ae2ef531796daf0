-- Prefix-cache hits cost a rank no work.
SELECT layer, rank, sum(tokens * part) AS tokens, sum(tokens * part) / avg(sum(tokens * part)) OVER (PARTITION BY layer) AS ratio
FROM expert_totals($run, cached := false{filters})
JOIN internal.placement($run, $ranks, NULL::INTEGER[][]) USING (layer, expert)
GROUP BY layer, rank
ORDER BY layer, rank
