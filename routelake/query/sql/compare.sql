-- Two runs over the same tokens, matched by request id, position and layer. Filters apply to the first run.

CREATE VIEW internal.filterable_spans WITH (DEFER_BINDING) AS
SELECT *, NULL AS phase, NULL AS cached, NULL AS policy_version FROM internal.spans;

-- A row for each choice of a router that both runs hold. From the first token at which a request differs between the
-- runs, its routers saw other text, and `shared` is NULL.
CREATE MACRO compare_tokens(run_a, run_b, $scan_filters) AS TABLE
WITH requests_a AS NOT MATERIALIZED (
    SELECT DISTINCT request_id
    FROM internal.filtered(
        'internal.filterable_spans', run_a, first_step := first_step, last_step := last_step, labels := labels,
        source := source, since := since, until := until
    )
),
spans_both AS NOT MATERIALIZED (
    FROM internal.spans SEMI JOIN requests_a USING (request_id) WHERE run IN (run_a, run_b)
),
spans_b AS NOT MATERIALIZED (FROM spans_both WHERE run = run_b),
diverged AS (
    SELECT request_id, min(position) AS position
    FROM (
        SELECT request_id, position
        FROM internal.held_tokens('spans_both', wins OR lends_ids)
        GROUP BY ALL
        HAVING min(token_id) <> max(token_id)
    )
    GROUP BY ALL
)
SELECT
    a.request_id, a.position, a.layer, a.experts AS experts_a, b.experts AS experts_b,
    CASE
        WHEN a.position >= diverged.position THEN NULL
        WHEN a.experts = b.experts THEN len(a.experts)
        ELSE len(list_intersect(a.experts, b.experts))
    END AS shared
FROM (
    FROM internal.routing_lists(internal.checked({'run': run_a, 'other': run_b, 'as_sets': true}, 'spans_b')) AS t
    WHERE layer IS NULL OR t.layer = layer
) AS b
JOIN internal.filtered_routing(run_a, $same_scan_filters) AS a
    ON a.request_id = b.request_id AND a.position = b.position AND a.layer = b.layer
LEFT JOIN diverged ON diverged.request_id = a.request_id;

-- The counts add up over any split of the requests. `per` is 'layer', 'position' or 'request_id'.
CREATE MACRO internal.compare_counts(per, run_a, run_b, $scan_filters) AS TABLE
SELECT
    COLUMNS([per]), count(shared) AS compared, count(*) - count(shared) AS skipped,
    count(*) FILTER (shared = len(experts_a)) AS same, sum(shared / len(experts_a)) AS overlap
FROM compare_tokens(run_a, run_b, $same_scan_filters)
GROUP BY ALL;

CREATE MACRO internal.compare_from(counts) AS TABLE
SELECT
    * EXCLUDE (compared, skipped, same, overlap),
    sum(t.compared)::BIGINT AS compared, sum(t.skipped)::BIGINT AS skipped,
    sum(t.same) / nullif(sum(t.compared), 0) AS same_set, sum(t.overlap) / sum(t.compared) AS overlap
FROM query_table(counts) AS t
GROUP BY ALL;

CREATE MACRO compare_layers(run_a, run_b, $scan_filters) AS TABLE
WITH counts AS (FROM internal.compare_counts('layer', run_a, run_b, $same_scan_filters))
FROM internal.compare_from('counts');

CREATE MACRO compare_positions(run_a, run_b, $scan_filters) AS TABLE
WITH counts AS (FROM internal.compare_counts('position', run_a, run_b, $same_scan_filters))
FROM internal.compare_from('counts');

CREATE MACRO compare_requests(run_a, run_b, $scan_filters) AS TABLE
WITH counts AS (FROM internal.compare_counts('request_id', run_a, run_b, $same_scan_filters))
FROM internal.compare_from('counts');
