-- The tokens that the other run routes to other experts.
SELECT position, count(*) AS layers
FROM compare_tokens($run, $other, layer := $only_layer)
WHERE request_id = $request AND position >= $start AND position < $stop AND shared < len(experts_a)
GROUP BY position
ORDER BY position
