-- The views that scan token files, over runs of every shape.
--
-- DuckDB works out `routelake_any_span` while it plans, and drops a branch that has no work. A span that a branch does
-- not want stays in its join with a row number that matches nothing: a join with no spans at all would have no file
-- ids to go by, and would read ahead in files that are not the filter's.

CREATE MACRO internal.held_tokens(chosen, wanted) AS TABLE
SELECT
    spans.* EXCLUDE (start, stop), position, token_id, if(hides_logprobs, NULL, logprob) AS logprob, policy_version,
    CASE WHEN response THEN 'response' ELSE 'prompt' END AS phase
FROM (SELECT * REPLACE (CASE WHEN wanted THEN segment_row ELSE -1 END AS segment_row) FROM query_table(chosen)) AS spans
JOIN ($all_tokens) USING (file_id, segment_row)
WHERE position >= spans.start AND position < spans.stop;

CREATE VIEW tokens WITH (DEFER_BINDING) AS
-- Positions that one segment holds.
SELECT run, request_id, step, position, token_id, phase, policy_version, logprob, routed AS valid, attempt, parent, episode
FROM internal.held_tokens('internal.spans', NOT shared)
UNION ALL
-- Positions that several hold: the id and the logprob come from the first segment that has one.
SELECT
    run, request_id, step, position, arg_min(token_id, precedence), any_value(phase),
    any_value(policy_version) FILTER (wins), arg_min(logprob, precedence), bool_or(routed),
    any_value(attempt), any_value(parent), any_value(episode)
FROM internal.held_tokens('internal.spans', shared)
WHERE routelake_any_span('shared')
GROUP BY run, request_id, step, position
UNION ALL
-- Positions that none holds.
SELECT run, request_id, NULL, unnest(range(start, stop))::INTEGER, NULL, 'prompt', NULL, NULL, false,
    attempt, parent, episode
FROM internal.gaps;

-- Where the winning segment came without token ids, another may lend them.
CREATE VIEW internal.lent_ids WITH (DEFER_BINDING) AS
SELECT run, request_id, position, arg_min(token_id, precedence) AS token_id
FROM internal.held_tokens('internal.spans', lends_ids)
WHERE routelake_any_span('lends_ids')
GROUP BY ALL;

CREATE VIEW routing WITH (DEFER_BINDING) AS
SELECT routed.* REPLACE (coalesce(routed.token_id, lent.token_id) AS token_id)
FROM ($all_routing) AS routed
LEFT JOIN internal.lent_ids AS lent USING (run, request_id, position);

CREATE MACRO internal.routing_lists(chosen) AS TABLE $all_lists;

CREATE VIEW token_routing WITH (DEFER_BINDING) AS
SELECT routed.* REPLACE (coalesce(routed.token_id, lent.token_id) AS token_id)
FROM internal.routing_lists('internal.spans') AS routed
LEFT JOIN internal.lent_ids AS lent USING (run, request_id, position);
