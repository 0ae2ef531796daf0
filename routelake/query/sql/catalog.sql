-- The views that the commit files alone can answer. The tables in `internal` come from query/tables.py.

CREATE VIEW runs AS
SELECT
    run, model, num_layers, num_experts, top_k,
    coalesce(requests, 0) AS requests,
    coalesce(tokens, 0) AS tokens,
    coalesce(routed_tokens, 0) AS routed_tokens,
    moe_layers, ranked, rollup_labels, metadata::JSON AS metadata, finished
FROM internal.runs
LEFT JOIN (
    SELECT run, count(*) AS requests, sum(tokens)::BIGINT AS tokens, sum(routed_tokens)::BIGINT AS routed_tokens
    FROM internal.requests
    GROUP BY run
) USING (run)
ORDER BY run;

CREATE VIEW requests AS
SELECT
    run, request_id, step, group_id, labels, annotations, tokens, routed_tokens, finish_reason,
    CASE
        WHEN (CASE WHEN segments > 1 THEN routelake_in_conflict(run, request_id) END) THEN 'conflict'
        WHEN complete THEN 'complete'
        ELSE 'open'
    END AS status,
    policy_version, segments, captured_at
FROM internal.requests;

CREATE VIEW segments AS
SELECT
    run, request_id, start, stop, step, policy_version, source, captured_at,
    (num_rows - coalesce(list_sum([hole.stop - hole.start FOR hole IN missing]), 0))::INTEGER AS routed_tokens,
    missing_reason, prompt_tokens, cached_tokens, policy_text, group_id, labels, final, finish_reason,
    writer, sequence, "index", file
FROM internal.segments;
