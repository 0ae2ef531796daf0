-- The stretches that were routed by the same weights. `policy_text` is an engine's own name for them.
WITH own AS NOT MATERIALIZED (FROM internal.spans WHERE run = $run AND request_id = $request),
routed AS (
    SELECT
        position, policy_version, policy_text,
        row_number() OVER (ORDER BY position)
            - row_number() OVER (PARTITION BY policy_version, policy_text ORDER BY position) AS others_before
    FROM internal.held_tokens('own', wins AND routed)
)
SELECT min(position) AS start, max(position) + 1 AS stop, policy_version, policy_text
FROM routed
WHERE policy_version NOTNULL OR policy_text NOTNULL
GROUP BY policy_version, policy_text, others_before
ORDER BY start
