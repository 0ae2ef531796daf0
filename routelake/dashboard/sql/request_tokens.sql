SELECT position, token_id, phase, policy_version, logprob, valid
FROM tokens
WHERE run = $run AND request_id = $request AND position >= $start AND position < $stop
ORDER BY position
