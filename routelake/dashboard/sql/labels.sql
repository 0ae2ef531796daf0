-- In one SELECT with the unnest, DuckDB 2.0 applies DISTINCT to the key alone.
SELECT DISTINCT key, value
FROM (SELECT unnest(map_entries(labels), recursive := true) FROM expert_load WHERE run = $run AND expert = 0)
ORDER BY ALL
LIMIT 1000
