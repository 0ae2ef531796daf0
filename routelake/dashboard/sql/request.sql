-- The last token is never missing, and has routing only after a teacher-forced pass.
WITH routed AS (SELECT max(stop) AS stop FROM internal.spans WHERE run = $run AND request_id = $request AND routed)
SELECT requests.*, greatest(tokens - 1, stop) - routed_tokens AS missing_tokens
FROM requests, routed
WHERE run = $run AND request_id = $request
