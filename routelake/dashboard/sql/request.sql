SELECT requests.*, missing_tokens
FROM requests JOIN (SELECT run, request_id, missing_tokens FROM internal.requests) USING (run, request_id)
WHERE run = $run AND request_id = $request
