SELECT
    {period} AS period, avg(max_vio) AS mean_max_vio, max(max_vio) AS worst_max_vio,
    first(layer ORDER BY max_vio DESC, layer) AS worst_layer
FROM (SELECT *, began_at AS captured_at FROM internal.balance_per($run, $by{filters}))
WHERE period IS NOT NULL
    AND layer = $only_layer
GROUP BY period
ORDER BY period
