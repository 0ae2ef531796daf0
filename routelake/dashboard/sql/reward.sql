SELECT {period} AS period, avg(annotations['reward']) AS mean_reward, count(*) AS requests
FROM requests
WHERE run = $run AND isfinite(annotations['reward']) AND period IS NOT NULL
    AND step >= $first_step
    AND step <= $last_step
    AND labels[$label] = $value
GROUP BY period
ORDER BY period
