-- Expert load, from the rollups. No token file is scanned, but for rows that were deleted or overlapped.

CREATE VIEW internal.cells WITH (DEFER_BINDING) AS
SELECT files.run, cells.* EXCLUDE (file_id) REPLACE (files.step AS step)
FROM read_parquet(
    'routelake://expert_load/*',
    hive_partitioning = true, hive_types = {'file_id': BIGINT}, explicit_cardinality = 1_000_000_000
) AS cells
JOIN internal.rollups AS files ON files.file_id = cells.file_id AND files.step IS NOT DISTINCT FROM cells.step;

CREATE VIEW expert_load WITH (DEFER_BINDING) AS
SELECT
    run, step, policy_version, phase, cached, labels, source, captured_at, layer,
    unnest(range(len(cells.tokens)))::INTEGER AS expert,
    unnest(cells.tokens) AS tokens,
    attempt
FROM internal.cells;

-- Aggregates over one layer's experts, with a row for each, idle ones included. Entropy and divergence are in nats.
CREATE MACRO load_max_vio(tokens) AS max(tokens) / avg(tokens) - 1;
CREATE MACRO load_cv(tokens) AS stddev_pop(tokens) / avg(tokens);
CREATE MACRO load_entropy(tokens) AS
greatest(ln(nullif(sum(tokens), 0)) - sum(tokens * ln(nullif(tokens, 0))) / sum(tokens), 0);
CREATE MACRO internal.count_above(loads, bound) AS len(list_filter(loads, lambda each: each > bound));

-- The Jensen-Shannon divergence of two columns of shares.
CREATE MACRO internal.kl_to_middle(p, q) AS CASE WHEN p > 0 THEN p * ln(2 * p / (p + q)) ELSE 0 END;
CREATE MACRO internal.js(p, q) AS greatest(sum(internal.kl_to_middle(p, q) + internal.kl_to_middle(q, p)) / 2, 0);

-- The sums that are asked for most come from query/load_sums.py, which is quicker than `expert_load` and remembers
-- what it has summed. It knows only the rollup labels. A hot expert has more than twice its layer's mean load.
CREATE VIEW internal.loaded WITH (DEFER_BINDING) AS SELECT DISTINCT run FROM internal.rollups;

CREATE VIEW internal.load_labels WITH (DEFER_BINDING) AS
SELECT run, unnest(routelake_labels(run), recursive := true) FROM internal.loaded;

CREATE VIEW layer_balance WITH (DEFER_BINDING) AS
SELECT run, step, b.layer, b.max_vio, b.cv, b.entropy, b.dead_experts, b.hot_experts, b.attempt
FROM (
    SELECT run, step, unnest(routelake_step_balance(run, step)) AS b FROM (SELECT DISTINCT run, step FROM internal.rollups)
);

-- `per` is 'step', 'minute' or 'hour'. A row has a `step` or a `began_at`.
CREATE MACRO internal.balance_per(run, per, $load_filters) AS TABLE
WITH summed AS NOT MATERIALIZED (
    SELECT unnest(routelake_balance(t.run, internal.cell_filters($same_load_filters), per), recursive := true)
    FROM internal.loaded AS t
    WHERE t.run = run
),
load AS NOT MATERIALIZED (
    SELECT
        if(per = 'step', step, NULL) AS step,
        if(per = 'step', NULL, to_timestamp(epoch_us(captured_at) // 1_000_000 // seconds * seconds)) AS began_at,
        layer, expert, sum(tokens)::DOUBLE AS tokens, max(attempt) AS attempt
    FROM filtered_load(run, $same_load_filters), (SELECT if(per = 'hour', 3600, 60) AS seconds)
    GROUP BY ALL
),
scanned AS NOT MATERIALIZED (
    SELECT
        step, began_at, layer, max(attempt) AS attempt, sum(tokens) AS picks,
        load_max_vio(tokens) AS max_vio, load_cv(tokens) AS cv, load_entropy(tokens) AS entropy,
        count(*) FILTER (tokens = 0) AS dead_experts, internal.count_above(list(tokens), 2 * avg(tokens)) AS hot_experts
    FROM load
    GROUP BY ALL
)
FROM query_table(internal.checked({'run': run, 'phase': phase, 'labels': internal.label_names(labels)}, 'summed', 'scanned'));

CREATE MACRO balance(run, $load_filters) AS TABLE
SELECT step, layer, max_vio, cv, entropy, dead_experts, hot_experts, attempt
FROM internal.balance_per(run, 'step', $same_load_filters);

CREATE MACRO expert_totals(run, $load_filters) AS TABLE
WITH summed AS NOT MATERIALIZED (
    SELECT unnest(routelake_totals(t.run, internal.cell_filters($same_load_filters)), recursive := true)
    FROM internal.loaded AS t
    WHERE t.run = run
),
scanned AS NOT MATERIALIZED (
    SELECT layer, expert, sum(tokens)::BIGINT AS tokens FROM filtered_load(run, $same_load_filters) GROUP BY ALL
)
SELECT layer, expert, tokens, tokens / avg(tokens) OVER (PARTITION BY layer) AS ratio
FROM query_table(internal.checked({'run': run, 'phase': phase, 'labels': internal.label_names(labels)}, 'summed', 'scanned'));

-- Which rank holds each expert, and what part of its load. Without a map, ranks hold runs of experts, and where those
-- do not divide evenly the first ranks hold one more.
CREATE MACRO internal.placement(run, ranks, placement) AS TABLE
WITH layers AS (
    SELECT unnest(moe_layers) AS layer, unnest(range(len(moe_layers))) AS moe_index, num_layers, num_experts
    FROM query_table(internal.checked({'run': run, 'ranks': ranks, 'placement': placement}, 'internal.runs')) AS t
    WHERE t.run = run
),
contiguous AS (
    SELECT layer, rank, unnest(range(
        rank * (num_experts // ranks) + least(rank, num_experts % ranks),
        (rank + 1) * (num_experts // ranks) + least(rank + 1, num_experts % ranks)
    )) AS expert
    FROM layers, range(ranks) AS each(rank)
    WHERE placement IS NULL
),
mapped AS (
    SELECT layer, unnest(range(len(held))) // (len(held) // ranks) AS rank, unnest(held) AS expert
    FROM (
        SELECT
            layer,
            placement[1 + CASE len(placement) WHEN num_layers THEN layer WHEN 1 THEN 0 ELSE moe_index END] AS held
        FROM layers
    )
)
SELECT layer, rank::INTEGER AS rank, expert::INTEGER AS expert, 1 / count(*) OVER (PARTITION BY layer, expert) AS part
FROM (FROM contiguous UNION ALL FROM mapped);

CREATE MACRO rank_load(run, ranks, physical_to_logical_map := NULL, $load_filters) AS TABLE
SELECT step, layer, rank, sum(tokens * part) AS tokens
FROM filtered_load(run, $same_load_filters)
JOIN internal.placement(run, ranks, physical_to_logical_map::INTEGER[][]) USING (layer, expert)
GROUP BY ALL;

CREATE MACRO balancedness(run, ranks, physical_to_logical_map := NULL, $load_filters) AS TABLE
SELECT step, layer, avg(tokens) / max(tokens) AS balancedness
FROM rank_load(run, ranks, physical_to_logical_map, $same_load_filters)
GROUP BY ALL;

CREATE VIEW layer_drift WITH (DEFER_BINDING) AS
WITH shares AS (
    SELECT *, tokens / sum(tokens) OVER (PARTITION BY run, step, layer) AS share
    FROM (
        SELECT run, step, layer, expert, sum(tokens)::DOUBLE AS tokens, max(attempt) AS attempt
        FROM expert_load
        WHERE step IS NOT NULL
        GROUP BY ALL
    )
),
pairs AS (
    SELECT *, lag(step) OVER history AS previous_step, lag(share) OVER history AS previous_share
    FROM shares
    WINDOW history AS (PARTITION BY run, layer, expert ORDER BY step)
)
SELECT run, step, previous_step, layer, internal.js(share, previous_share) AS js_divergence, attempt
FROM pairs
WHERE previous_step IS NOT NULL
GROUP BY ALL;

CREATE MACRO drift(run_a, run_b, step_a := NULL, step_b := NULL, $load_filters) AS TABLE
SELECT layer, internal.js(a.ratio / num_experts, b.ratio / num_experts) AS js_divergence
FROM expert_totals(
    run_a, first_step := coalesce(step_a, first_step), last_step := coalesce(step_a, last_step), $same_cell_filters
) AS a
JOIN expert_totals(
    run_b, first_step := coalesce(step_b, first_step), last_step := coalesce(step_b, last_step), $same_cell_filters
) AS b USING (layer, expert),
query_table(internal.checked({'run': run_a, 'other': run_b}, 'internal.runs')) AS t
WHERE t.run = run_a
GROUP BY ALL;

-- `share` is the part of a value's tokens that reach an expert, and `lift` is that over the part of all tokens that do.
CREATE MACRO label_specialization(run, label, $load_filters) AS TABLE
WITH load AS (
    SELECT t.labels[label] AS value, layer, expert, sum(tokens)::BIGINT AS tokens
    FROM internal.filtered(
        internal.checked(
            {'run': run, 'phase': phase, 'labels': list_append(internal.label_names(labels), label)},
            'expert_load', 'internal.scanned_load'
        ),
        run, $same_load_filters
    ) AS t
    GROUP BY ALL
),
shares AS (
    SELECT
        *, tokens / sum(tokens) OVER (PARTITION BY value, layer) AS own,
        sum(tokens) OVER (PARTITION BY layer, expert) / sum(tokens) OVER (PARTITION BY layer) AS overall
    FROM load
)
SELECT value, layer, expert, tokens, own * top_k AS share, own / nullif(overall, 0) AS lift
FROM shares, internal.runs AS t
WHERE t.run = run;
