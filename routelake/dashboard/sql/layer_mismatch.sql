-- Each cell is the worst of as many steps as keep the chart's columns visible.
SELECT
    step // $stride * $stride AS period, try_cast(split_part(name, '/', 3) AS INTEGER) AS layer, max(value) AS value,
    arg_max(step, value) AS worst_period
FROM step_metrics
WHERE run = $run AND starts_with(name, 'routelake/router_mismatch/') AND layer NOTNULL AND isfinite(value)
    AND layer IN (SELECT unnest(moe_layers) FROM internal.runs WHERE run = $run)
    AND step >= $first_step
    AND step <= $last_step
GROUP BY period, layer
ORDER BY period, layer
