-- The views that the catalog alone can answer.

CREATE VIEW runs WITH (DEFER_BINDING) AS
SELECT
    run, model, num_layers, num_experts, top_k, requests, tokens, routed_tokens, moe_layers, ranked, rollup_labels,
    metadata::JSON AS metadata, finished
FROM internal.totals
ORDER BY run;

CREATE VIEW requests WITH (DEFER_BINDING) AS
SELECT
    run, request_id, step, group_id, labels, annotations, tokens, routed_tokens, finish_reason,
    CASE
        WHEN (CASE WHEN segments > 1 THEN routelake_in_conflict(run, request_id) END) THEN 'conflict'
        WHEN complete THEN 'complete'
        ELSE 'open'
    END AS status,
    policy_version, segments, captured_at
FROM internal.requests;

CREATE VIEW segments WITH (DEFER_BINDING) AS
SELECT
    run, request_id, start, stop, step, policy_version, source, captured_at,
    (num_rows - coalesce(list_sum([hole.stop - hole.start FOR hole IN missing]), 0))::INTEGER AS routed_tokens,
    missing_reason, prompt_tokens, cached_tokens, policy_text, group_id, labels, final, finish_reason,
    writer, sequence, "index", file
FROM internal.segments;

-- Each position of each request once, in ranges. A token has the step and the labels of the segment that holds it, or
-- else its request's. A request's last token was never forwarded, so it is not missing.
CREATE VIEW internal.ranges WITH (DEFER_BINDING) AS
SELECT
    run, request_id, spans.step, spans.labels, CASE WHEN response THEN 'response' ELSE 'prompt' END AS phase,
    stop - start AS tokens,
    CASE WHEN routed THEN stop - start END AS routed,
    CASE WHEN NOT routed THEN least(stop, requests.tokens - 1) - start END AS missing
FROM internal.spans JOIN internal.requests USING (run, request_id)
WHERE wins
UNION ALL
SELECT run, request_id, step, labels, 'prompt', stop - start, NULL, stop - start
FROM internal.gaps JOIN internal.requests USING (run, request_id);

-- A request counts in the step of its last segment. A step of which retention left only the rollups has no requests.
CREATE VIEW steps WITH (DEFER_BINDING) AS
WITH parts AS (
    SELECT run, step, tokens, routed, missing FROM internal.ranges
    UNION ALL BY NAME
    SELECT run, step, request_id, annotations['reward'] AS reward, captured_at FROM internal.requests
    UNION ALL BY NAME
    SELECT run, step FROM internal.expired_steps
)
SELECT
    run, step, count(request_id) AS requests,
    coalesce(sum(tokens), 0)::BIGINT AS tokens,
    coalesce(sum(routed), 0)::BIGINT AS routed_tokens,
    coalesce(sum(missing), 0)::BIGINT AS missing_tokens,
    routed_tokens / nullif(routed_tokens + missing_tokens, 0) AS coverage,
    avg(reward) FILTER (isfinite(reward)) AS mean_reward,
    max(captured_at) AS captured_at
FROM parts
GROUP BY run, step;
