SELECT {period} AS period, sum(reward) / sum(rewards) AS mean_reward, sum(rewards) AS requests
FROM (SELECT *, minute AS captured_at FROM internal.tallied($run{filters}))
WHERE rewards > 0 AND period IS NOT NULL
GROUP BY period
ORDER BY period
