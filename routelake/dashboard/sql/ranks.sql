-- Prefix-cache hits cost a rank no work.
SELECT layer, rank, sum(tokens) AS tokens, sum(tokens) / avg(sum(tokens)) OVER (PARTITION BY layer) AS ratio
FROM rank_load($run, $ranks, cached := false{filters})
GROUP BY layer, rank
ORDER BY layer, rank
