SELECT key, value FROM internal.load_labels WHERE run = $run ORDER BY ALL LIMIT 1000
