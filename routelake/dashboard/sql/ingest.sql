-- Each run's last three hours.
SELECT run, minute, sum(tokens) AS tokens, min(first) AS first_capture
FROM internal.arrivals
GROUP BY run, minute
QUALIFY minute > max(minute) OVER (PARTITION BY run) - INTERVAL 3 HOURS
ORDER BY run, minute
