WITH load AS (
    SELECT {period} AS period, layer, expert, sum(tokens) AS tokens
    FROM filtered_load($run{filters})
    GROUP BY ALL
),
layers AS (SELECT period, layer, load_max_vio(tokens) AS max_vio FROM load GROUP BY ALL)
SELECT
    period, avg(max_vio) AS mean_max_vio, max(max_vio) AS worst_max_vio,
    first(layer ORDER BY max_vio DESC, layer) AS worst_layer
FROM layers
WHERE period IS NOT NULL
GROUP BY period
ORDER BY period
