SELECT
    start, stop, prompt_tokens, routed_tokens, step, policy_version, source, missing_reason, finish_reason,
    policy_text, captured_at, attempt
FROM segments
WHERE run = $run AND request_id = $request
ORDER BY stop, start
