-- A request's parent, the others that branch from that parent, and its own branches.
WITH own AS (SELECT parent FROM internal.requests WHERE run = $run AND request_id = $relative)
SELECT
    CASE WHEN request_id = (FROM own) THEN 'parent' WHEN parent = $relative THEN 'branch' ELSE 'sibling' END AS relation,
    request_id, step, tokens, annotations['reward'] AS reward, count(*) OVER () AS matches
FROM internal.requests
WHERE run = $run AND request_id <> $relative AND (request_id = (FROM own) OR parent = $relative OR parent = (FROM own))
ORDER BY request_id = (FROM own) DESC, parent = $relative DESC, captured_at, request_id
LIMIT 200
