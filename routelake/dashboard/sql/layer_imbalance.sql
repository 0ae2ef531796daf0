-- Each cell is the worst of as many steps, or seconds, as keep the chart's columns visible.
SELECT own // $stride * $stride AS period, layer, max(max_vio) AS value, arg_max(own, max_vio) AS worst_period
FROM (SELECT *, coalesce(step, epoch(began_at)::BIGINT) AS own FROM internal.balance_per($run, $by{filters}))
WHERE own NOTNULL
GROUP BY period, layer
ORDER BY period, layer
