-- The token files of all runs of one shape.
--
-- A span is a range of positions in one segment (see lake/merge.py). A filter on run, request or step narrows the
-- spans, and DuckDB then opens only their files. The stated cardinality keeps the files on the streamed side of a join.

CREATE MACRO internal.${folder}_files() AS TABLE
FROM read_parquet(
    'routelake://$folder/*',
    hive_partitioning = true, hive_types = {'file_id': INTEGER}, explicit_cardinality = 1_000_000_000
);

CREATE MACRO internal.$folder() AS TABLE
SELECT file_id, segment_row, position, token_id, logprob, policy_version
FROM internal.${folder}_files();

-- A branch for each layer, so that a filter on `layer` leaves the other layers' columns unread.
CREATE MACRO internal.${folder}_routing() AS TABLE
WITH files AS NOT MATERIALIZED (FROM internal.${folder}_files()),
words AS (
    $layers
),
routed AS (
    SELECT spans.run, spans.request_id, spans.step, spans.response, spans.cached_tokens, words.*
    FROM words
    JOIN internal.spans USING (file_id, segment_row)
    WHERE spans.wins AND spans.routed AND position >= spans.start AND position < spans.stop
)
SELECT
    run, request_id, step, position, token_id,
    CASE WHEN response THEN 'response' ELSE 'prompt' END AS phase,
    policy_version, layer, slot::INTEGER AS slot,
    (($word >> (slot % $lanes * $bits)) & $mask)::INTEGER AS expert,
    position < cached_tokens AS cached
FROM routed, range($top_k) AS slots(slot);
