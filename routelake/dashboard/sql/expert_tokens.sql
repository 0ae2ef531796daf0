-- The tokens that mark the expert: those whose counts its overall share explains worst, by the likelihood ratio.
-- Tokens with the same counts are listed all or not at all, unless nothing else is left. `ties` says how many they are.
WITH counts AS (
    SELECT token_id, coalesce(sum(tokens) FILTER (expert = $expert), 0) AS routed, any_value(occurrences) AS seen
    FROM vocabulary_specialization($run, layer := $layer{filters})
    GROUP BY token_id
),
scored AS (
    SELECT
        *, routed / seen AS share,
        routed * ln(share / overall) + if(share < 1, (seen - routed) * ln((1 - share) / (1 - overall)), 0) AS evidence
    FROM counts, (SELECT sum(routed) / sum(seen) AS overall FROM counts)
    WHERE routed > 0 AND share >= overall
)
SELECT token_id, routed AS tokens, share, seen AS occurrences, count(*) OVER (PARTITION BY routed, seen) AS ties
FROM scored
WINDOW best AS (ORDER BY evidence DESC, seen DESC)
QUALIFY count(*) OVER best <= 12 OR rank() OVER best = 1
ORDER BY evidence DESC, seen DESC, hash(token_id)
LIMIT 12
