-- The token files of all runs of one shape.
--
-- A span is a range of positions in one segment (see lake/catalog/merge.py). A filter on run, request or step narrows the
-- spans, and DuckDB then opens only their files. The stated cardinality keeps the files on the streamed side of a join.

CREATE VIEW internal.${folder}_files WITH (DEFER_BINDING) AS
SELECT * EXCLUDE (request_id)  -- the spans have it, and query/token_files.py does not check it
FROM read_parquet(
    'routelake://$folder/*',
    hive_partitioning = true, hive_types = {'file_id': BIGINT}, explicit_cardinality = 1_000_000_000
);

CREATE VIEW internal.${folder}_tokens WITH (DEFER_BINDING) AS
SELECT file_id, segment_row, position, token_id, logprob, policy_version
FROM internal.${folder}_files;

-- A branch for each layer, so that a filter on `layer` leaves the other layers' columns unread.
CREATE VIEW internal.${folder}_layers WITH (DEFER_BINDING) AS
WITH files AS NOT MATERIALIZED (FROM internal.${folder}_files)
$layers;

-- `chosen` names `internal.spans`, or a table with some of its rows.
CREATE MACRO internal.${folder}_words(chosen) AS TABLE
SELECT
    spans.run, request_id, step, words.*, CASE WHEN response THEN 'response' ELSE 'prompt' END AS phase,
    position < cached_tokens AS cached, labels, source, captured_at, attempt, parent, episode
FROM query_table(chosen) AS spans
JOIN internal.${folder}_layers AS words USING (file_id, segment_row)
WHERE spans.wins AND spans.routed AND position >= spans.start AND position < spans.stop;

CREATE VIEW internal.${folder}_routing WITH (DEFER_BINDING) AS
SELECT
    run, request_id, step, position, token_id, phase, policy_version, layer, slot::INTEGER AS slot,
    (($word >> (slot % $lanes * $bits)) & $mask)::INTEGER AS expert, cached, attempt, parent, episode
FROM internal.${folder}_words('internal.spans'), range($top_k) AS slots(slot);

CREATE MACRO internal.${folder}_lists(chosen) AS TABLE
SELECT
    run, request_id, step, position, token_id, phase, policy_version, layer, [$experts] AS experts,
    cached, labels, source, captured_at, attempt, parent, episode
FROM internal.${folder}_words(chosen);
