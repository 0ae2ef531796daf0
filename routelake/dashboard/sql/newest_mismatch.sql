SELECT
    run, arg_max(value, step) FILTER (name = 'routelake/router_mismatch') AS router_mismatch,
    arg_max(value, step) FILTER (name = 'routelake/k3_kl') AS k3_kl
FROM step_metrics
GROUP BY run
ORDER BY run
