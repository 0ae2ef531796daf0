SELECT
    source, writer, max(attempt) AS attempt, max(step) AS last_step, sum(segments) AS segments, sum(stuck) AS stuck,
    min(first) AS first_capture, max(last) AS last_capture,
    writer IN (SELECT writer FROM internal.open_writers WHERE run = $run) AS open,
    min(step) AS first_step
FROM internal.arrivals
WHERE run = $run
GROUP BY source, writer
ORDER BY open DESC, last_capture DESC
LIMIT 500
