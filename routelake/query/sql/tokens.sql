-- The views that scan token files, over runs of every shape. The `any` switches are literals, so that DuckDB
-- drops a branch that has no work before it opens a file for it.

CREATE MACRO internal.held_tokens() AS TABLE
SELECT
    spans.* EXCLUDE (start, stop), position, token_id, logprob, policy_version,
    CASE WHEN response THEN 'response' ELSE 'prompt' END AS phase
FROM ($all_tokens)
JOIN internal.spans USING (file_id, segment_row)
WHERE position >= spans.start AND position < spans.stop;

CREATE VIEW tokens AS
-- Positions that one segment holds.
SELECT run, request_id, step, position, token_id, phase, policy_version, logprob, routed AS valid
FROM internal.held_tokens()
WHERE NOT shared
UNION ALL
-- Positions that several hold: the id and the logprob come from the first segment that has one.
SELECT
    run, request_id, any_value(step) FILTER (wins), position, arg_min(token_id, precedence), any_value(phase),
    any_value(policy_version) FILTER (wins), arg_min(logprob, precedence), bool_or(routed)
FROM internal.held_tokens()
WHERE $any_shared AND shared
GROUP BY run, request_id, position
UNION ALL
-- Positions that none holds.
SELECT run, request_id, NULL, unnest(range(start, stop))::INTEGER, NULL, 'prompt', NULL, NULL, false
FROM internal.gaps;

-- Where the winning segment came without token ids, another may lend them.
CREATE VIEW routing AS
SELECT routed.* REPLACE (coalesce(routed.token_id, lent.token_id) AS token_id)
FROM ($all_routing) AS routed
LEFT JOIN (
    SELECT run, request_id, position, arg_min(token_id, precedence) AS token_id
    FROM internal.held_tokens()
    WHERE $any_lends_ids AND lends_ids
    GROUP BY ALL
) AS lent USING (run, request_id, position);
