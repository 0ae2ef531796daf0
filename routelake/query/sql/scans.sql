-- Metrics that need each token's experts, and so scan the token files.

-- The counts add up over any split of the requests. A pair of an expert with itself counts that expert's tokens.
CREATE MACRO internal.coactivation_counts(run, $scan_filters) AS TABLE
SELECT t.layer, expert, other, count(*) AS tokens
FROM (
    SELECT t.layer, expert, unnest(experts) AS other
    FROM (
        SELECT t.layer, experts, unnest(experts) AS expert FROM internal.filtered_routing(run, $same_scan_filters) AS t
    ) AS t
) AS t
GROUP BY ALL;

CREATE MACRO internal.coactivation_from(counts) AS TABLE
SELECT layer, expert, other, tokens, tokens / max(tokens) OVER (PARTITION BY layer, expert) AS share
FROM (SELECT layer, expert, other, sum(tokens)::BIGINT AS tokens FROM query_table(counts) GROUP BY ALL)
QUALIFY expert <> other;

CREATE MACRO coactivation(run, $scan_filters) AS TABLE
WITH counts AS (FROM internal.coactivation_counts(run, $same_scan_filters))
FROM internal.coactivation_from('counts');

CREATE MACRO vocabulary_specialization(run, $scan_filters) AS TABLE
WITH counts AS (
    SELECT t.layer, token_id, expert, count(*) AS tokens
    FROM (
        SELECT t.layer, token_id, unnest(experts) AS expert FROM internal.filtered_routing(run, $same_scan_filters) AS t
    ) AS t
    WHERE token_id IS NOT NULL
    GROUP BY ALL
)
SELECT
    counts.*, (sum(tokens) OVER (PARTITION BY counts.layer, token_id) // top_k)::BIGINT AS occurrences,
    tokens / occurrences AS share
FROM counts, internal.runs AS t
WHERE t.run = run;

-- Over pairs of neighbouring tokens that both have routing. Slot 0 is the top expert only in a ranked run.
CREATE MACRO repeat_rate(run, $scan_filters) AS TABLE
WITH pairs AS (
    SELECT t.layer, experts, lag(experts) OVER request AS before, position - lag(position) OVER request AS distance
    FROM internal.filtered_routing(run, $same_scan_filters) AS t
    WINDOW request AS (PARTITION BY t.layer, request_id ORDER BY position)
)
SELECT
    pairs.layer, count(*) AS pairs,
    avg((experts[1] = before[1])::INTEGER) FILTER (ranked) AS same_top,
    avg(list_has_any(experts, before)::INTEGER) AS any_shared
FROM pairs, internal.runs AS t
WHERE t.run = run AND distance = 1
GROUP BY ALL;

-- The part of each side's tokens that reach an expert. Requests without the annotation are on neither side.
CREATE MACRO reward_contrast(run, annotation := 'reward', threshold := 0, $scan_filters) AS TABLE
WITH counts AS (
    SELECT t.layer, expert, count(*) FILTER (rewarded) AS rewarded, count(*) FILTER (NOT rewarded) AS unrewarded
    FROM (
        SELECT t.layer, sides.rewarded, unnest(experts) AS expert
        FROM internal.filtered_routing(run, $same_scan_filters) AS t
        JOIN (
            SELECT request_id, annotations[annotation] > threshold AS rewarded
            FROM internal.requests AS t
            WHERE t.run = run AND NOT isnan(annotations[annotation])
        ) AS sides USING (request_id)
    ) AS t
    GROUP BY ALL
),
with_idle AS (
    SELECT t.layer, expert, sum(rewarded) AS rewarded, sum(unrewarded) AS unrewarded
    FROM (
        FROM counts
        UNION ALL
        SELECT DISTINCT counts.layer, unnest(range(num_experts))::INTEGER, 0, 0 FROM counts, internal.runs AS t
        WHERE t.run = run
    ) AS t
    GROUP BY ALL
)
SELECT
    with_idle.layer, expert,
    top_k * rewarded / nullif(sum(rewarded) OVER (PARTITION BY with_idle.layer), 0) AS rewarded_share,
    top_k * unrewarded / nullif(sum(unrewarded) OVER (PARTITION BY with_idle.layer), 0) AS unrewarded_share,
    rewarded_share - unrewarded_share AS difference
FROM with_idle, internal.runs AS t
WHERE t.run = run;
