FROM steps WHERE run = $run ORDER BY step
