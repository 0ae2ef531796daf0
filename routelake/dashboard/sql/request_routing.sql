SELECT position, layer, experts
FROM token_routing
WHERE run = $run AND request_id = $request AND position >= $start AND position < $stop
ORDER BY position, layer
