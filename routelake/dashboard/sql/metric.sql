SELECT step AS period, value
FROM step_metrics
WHERE run = $run AND name = $metric
    AND step >= $first_step
    AND step <= $last_step
ORDER BY period
