SELECT position, layer, experts_b, shared
FROM compare_tokens($run, $other)
WHERE request_id = $request AND position >= $start AND position < $stop
ORDER BY position, layer
