FROM compare_requests($run, $other, layer := $only_layer{filters})
WHERE same_set < 1 OR skipped > 0
ORDER BY same_set, overlap, request_id
LIMIT 50
