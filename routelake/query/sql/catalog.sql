-- The views that the catalog alone can answer.

CREATE VIEW runs WITH (DEFER_BINDING) AS
SELECT
    run, model, num_layers, num_experts, top_k, requests, tokens, routed_tokens, moe_layers, ranked, rollup_labels,
    metadata::JSON AS metadata, finished, attempt, format_version
FROM internal.totals
ORDER BY run;

CREATE VIEW requests WITH (DEFER_BINDING) AS
SELECT
    run, request_id, step, group_id, labels, annotations, tokens, routed_tokens, finish_reason,
    CASE
        WHEN (CASE WHEN joined THEN len(routelake_conflict(run, request_id)) > 0 END) THEN 'conflict'
        WHEN complete THEN 'complete'
        ELSE 'open'
    END AS status,
    policy_version, segments, captured_at, attempt, parent, episode
FROM internal.requests;

CREATE VIEW segments WITH (DEFER_BINDING) AS
SELECT
    run, request_id, start, stop, step, policy_version, source, captured_at,
    (num_rows - coalesce(list_sum([hole.stop - hole.start FOR hole IN missing]), 0))::INTEGER AS routed_tokens,
    missing_reason, prompt_tokens, cached_tokens, policy_text, group_id, labels, final, finish_reason,
    writer, sequence, "index", file, attempt, parent, episode
FROM internal.segments;

-- Each position of each request once, in ranges. A token has the step and the labels of the segment that holds it, or
-- else its request's. A request's last token was never forwarded, so it is not missing.
CREATE VIEW internal.ranges WITH (DEFER_BINDING) AS
SELECT
    run, request_id, spans.step, spans.labels, CASE WHEN response THEN 'response' ELSE 'prompt' END AS phase,
    spans.captured_at, stop - start AS tokens,
    CASE WHEN routed THEN stop - start END AS routed,
    CASE WHEN NOT routed THEN least(stop, requests.tokens - 1) - start END AS missing
FROM internal.spans JOIN internal.requests USING (run, request_id)
WHERE wins
UNION ALL
SELECT run, request_id, step, labels, 'prompt', captured_at, stop - start, NULL, stop - start
FROM internal.gaps JOIN internal.requests USING (run, request_id);

-- `internal.tallies` with every label, at a cost that follows the requests.
CREATE VIEW internal.request_tallies WITH (DEFER_BINDING) AS
SELECT run, step, labels, phase, date_trunc('minute', captured_at) AS minute, tokens, routed, missing
FROM internal.ranges
UNION ALL BY NAME
SELECT
    run, step, labels, date_trunc('minute', captured_at) AS minute, captured_at, 1 AS requests,
    coalesce(isfinite(annotations['reward']), false)::INTEGER AS rewards, if(rewards = 1, annotations['reward'], 0) AS reward
FROM internal.requests;

-- A request counts in the step of its last segment. query/tallies.py sums `internal.ranges` and the requests.
-- A step of which retention left only the rollups has no requests.
CREATE VIEW steps WITH (DEFER_BINDING) AS
SELECT
    run, step, coalesce(sum(t.requests), 0)::BIGINT AS requests,
    coalesce(sum(t.tokens), 0)::BIGINT AS tokens,
    coalesce(sum(routed), 0)::BIGINT AS routed_tokens,
    coalesce(sum(missing), 0)::BIGINT AS missing_tokens,
    routed_tokens / nullif(routed_tokens + missing_tokens, 0) AS coverage,
    sum(reward) / nullif(sum(rewards), 0) AS mean_reward,
    max(t.captured_at) AS captured_at,
    max(t.attempt) AS attempt
FROM (FROM internal.tallies UNION ALL BY NAME FROM internal.expired_steps) AS t
GROUP BY run, step;

-- A conflict shows only in the token files, which are read for the requests that a filter leaves.
CREATE VIEW conflicts WITH (DEFER_BINDING) AS
SELECT run, request_id, step, place.start, place.stop, place.message, attempt, parent, episode
FROM (SELECT *, unnest(routelake_conflict(run, request_id)) AS place FROM internal.requests WHERE joined);
