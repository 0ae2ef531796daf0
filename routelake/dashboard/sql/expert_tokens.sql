-- The tokens that it gets most in excess of its overall share.
WITH counts AS (
    SELECT token_id, coalesce(sum(tokens) FILTER (expert = $expert), 0) AS routed, any_value(occurrences) AS seen
    FROM vocabulary_specialization($run, layer := $layer{filters})
    GROUP BY token_id
)
FROM (
    SELECT token_id, routed AS tokens, routed / seen AS share
    FROM counts
    WHERE routed > 0
    ORDER BY routed - seen * (SELECT sum(routed) / sum(seen) FROM counts) DESC, token_id
    LIMIT 12
)
ORDER BY share DESC, token_id
