SELECT request_id, step, tokens, routed_tokens, segments, annotations['reward'] AS reward, labels, finish_reason
FROM requests
WHERE run = $run
    AND contains(request_id, $search)
    AND step >= $first_step
    AND step <= $last_step
ORDER BY step DESC, captured_at DESC, request_id
LIMIT 200
