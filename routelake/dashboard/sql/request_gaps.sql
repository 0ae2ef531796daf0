-- The stretches without routing. A segment's last token has its row in the next one, and a request's has none.
WITH unrouted AS (
    SELECT
        start, stop, missing_reason, source,
        stop IN (SELECT stop FROM internal.segments WHERE run = $run AND request_id = $request AND start + num_rows < stop) AS ends_segment
    FROM internal.spans
    WHERE run = $run AND request_id = $request AND wins AND NOT routed
),
pieces AS (
    SELECT start, stop - ends_segment::INTEGER AS stop, coalesce(missing_reason, 'its segment gives no reason') AS reason, source
    FROM unrouted
    UNION ALL
    SELECT start, stop, 'no segment with these rows has arrived', NULL
    FROM (
        SELECT start, stop FROM internal.gaps WHERE run = $run AND request_id = $request
        UNION ALL
        SELECT stop - 1, stop FROM unrouted WHERE ends_segment
    )
),
due AS (
    SELECT start, least(stop, tokens - 1) AS stop, reason, source
    FROM pieces, (SELECT tokens FROM internal.requests WHERE run = $run AND request_id = $request)
    WHERE start < least(pieces.stop, tokens - 1)
),
numbered AS (  -- pieces that adjoin have the same number of other tokens before them
    SELECT *, stop - sum(stop - start) OVER (PARTITION BY reason, source ORDER BY start) AS others_before FROM due
)
SELECT min(start) AS start, max(stop) AS stop, reason, source
FROM numbered
GROUP BY reason, source, others_before
ORDER BY start
