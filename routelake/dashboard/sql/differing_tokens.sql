-- `replaced` counts the experts that only the first run chose, over the layers.
WITH worst AS (
    SELECT
        request_id, position, count(*) AS layers, sum(len(experts_a) - shared) AS replaced,
        first(layer ORDER BY shared, layer) AS worst_layer
    FROM compare_tokens($run, $other, layer := $only_layer{filters})
    WHERE shared < len(experts_a)
    GROUP BY request_id, position
    ORDER BY replaced DESC, request_id, position
    LIMIT 50
)
SELECT worst.*, token_id
FROM worst JOIN tokens USING (request_id, position)
WHERE run = $run
    AND step >= $first_step
    AND step <= $last_step
ORDER BY replaced DESC, request_id, position
