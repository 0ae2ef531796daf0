SELECT step AS period, value, CASE WHEN NOT isfinite(value) THEN value::VARCHAR END AS not_finite
FROM step_metrics
WHERE run = $run AND name = $metric
    AND step >= $first_step
    AND step <= $last_step
ORDER BY period
