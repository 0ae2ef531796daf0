SELECT name, min(step) AS first_step, max(step) AS last_step
FROM step_metrics
WHERE run = $run AND NOT regexp_full_match(name, 'routelake/router_mismatch/\d+')
GROUP BY name
ORDER BY name
LIMIT 1000
