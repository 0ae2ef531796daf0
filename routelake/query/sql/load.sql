-- Expert load, from the rollups. No token file is scanned, but for rows that were deleted or overlapped.

CREATE VIEW expert_load AS
SELECT
    files.run, files.step, policy_version, phase, cached, labels, source, captured_at, layer,
    unnest(range(len(cells.tokens)))::INTEGER AS expert,
    unnest(cells.tokens) AS tokens
FROM read_parquet(
    'routelake://expert_load/*',
    hive_partitioning = true, hive_types = {'file_id': INTEGER}, explicit_cardinality = 1_000_000_000
) AS cells
JOIN internal.rollups AS files ON files.file_id = cells.file_id AND files.step IS NOT DISTINCT FROM cells.step;

-- Over all experts, idle ones included. Entropy is in nats: ln(num_experts) when the load is even.
CREATE VIEW layer_balance AS
WITH load AS (
    SELECT run, step, layer, expert, sum(tokens)::DOUBLE AS tokens
    FROM expert_load
    GROUP BY ALL
)
SELECT
    run, step, layer,
    max(tokens) / avg(tokens) - 1 AS max_vio,
    stddev_pop(tokens) / avg(tokens) AS cv,
    greatest(ln(sum(tokens)) - sum(tokens * ln(greatest(tokens, 1))) / sum(tokens), 0) AS entropy,
    count(*) FILTER (tokens = 0) AS dead_experts
FROM load
GROUP BY ALL;
