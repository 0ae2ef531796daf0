-- Where a prompt follows a response, and where a response follows a prompt with no gap between them.
WITH held AS (
    SELECT start, response, lag(response) OVER by_position AS before, lag(stop) OVER by_position = start AS adjoins
    FROM internal.spans
    WHERE run = $run AND request_id = $request AND wins
    WINDOW by_position AS (ORDER BY start)
)
SELECT start AS position, if(response, 'response', 'prompt') AS phase
FROM held
WHERE response <> before AND (adjoins OR before)
ORDER BY position
