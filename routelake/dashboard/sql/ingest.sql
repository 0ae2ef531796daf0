-- Each run's last three hours.
SELECT run, date_trunc('minute', captured_at) AS minute, sum(stop - start) AS tokens, min(captured_at) AS first_capture
FROM segments
GROUP BY run, minute
QUALIFY minute > max(minute) OVER (PARTITION BY run) - INTERVAL 3 HOURS
ORDER BY run, minute
