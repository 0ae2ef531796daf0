SELECT DISTINCT unnest(map_entries(labels), recursive := true)
FROM expert_load
WHERE run = $run AND expert = 0
ORDER BY ALL
LIMIT 1000
