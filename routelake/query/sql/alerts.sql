-- What is wrong now, and since which step. Load without a step is judged hour by hour.

-- `sizes` has run, by_hour, period, layer and picks. The first requests of a step are no fair sample of it, so until a
-- run is finished its two newest steps have `arrived` only at three quarters of the usual size. Of an hour, a tenth will do.
CREATE MACRO internal.with_arrival(sizes) AS TABLE
SELECT
    sized.*,
    finished OR lead(period, 2) OVER history NOTNULL OR coalesce(
        picks >= if(by_hour, 0.1, 0.75) * list_median(list(picks) OVER (history ROWS BETWEEN 5 PRECEDING AND 1 PRECEDING)),
        true
    ) AS arrived
FROM query_table(sizes) AS sized JOIN internal.runs USING (run)
WINDOW history AS (PARTITION BY run, by_hour, layer ORDER BY period);

CREATE VIEW alerts WITH (DEFER_BINDING) AS
WITH load AS MATERIALIZED (
    SELECT
        run, step, coalesce(step, epoch_us(captured_at) // 3_600_000_000) AS period, layer, expert,
        sum(tokens)::DOUBLE AS tokens
    FROM expert_load
    GROUP BY ALL
),
-- Were these materialized too, a filter on `run` would not reach the files.
sizes AS NOT MATERIALIZED (
    SELECT run, step, step IS NULL AS by_hour, period, layer, sum(tokens) AS picks, exp(load_entropy(tokens)) AS in_use
    FROM load
    GROUP BY run, step, period, layer
),
layers AS NOT MATERIALIZED (FROM internal.with_arrival('sizes')),

-- A layer uses exp(entropy) experts in effect: top_k if every token picks the same, and num_experts at most. It is
-- collapsing if it has lost 30% of the spread above top_k that it had in its first steps, or has a tenth of the range
-- left. A step with under 20 picks an expert is too small to judge.
judged AS (
    SELECT
        run, step, by_hour, period, layer, in_use, num_experts, top_k,
        list_median(list(in_use) OVER (
            PARTITION BY run, by_hour, layer ORDER BY period ROWS BETWEEN CURRENT ROW AND 4 FOLLOWING
        )) AS median_from_here,
        count(*) OVER (PARTITION BY run, by_hour, layer) AS periods
    FROM layers JOIN internal.runs USING (run)
    WHERE arrived AND picks >= 20 * num_experts AND top_k < num_experts
),
marked AS (
    SELECT
        *, first(CASE WHEN periods >= 10 THEN median_from_here ELSE in_use END) OVER history AS at_first,
        in_use - top_k < greatest(0.7 * (at_first - top_k), 0.1 * (num_experts - top_k)) AS collapsing
    FROM judged
    WINDOW history AS (PARTITION BY run, by_hour, layer ORDER BY period)
),
collapsing AS (
    SELECT
        run, 'collapsing_layer' AS kind, min(step) AS step, layer, arg_max(in_use, period) AS value,
        format(
            'layer {} is down to {:.1f} of {} experts in effect, from {:.1f}',
            layer, value, any_value(num_experts), any_value(at_first)
        ) AS message
    FROM (
        FROM marked
        QUALIFY period > coalesce(max(period) FILTER (NOT collapsing) OVER (PARTITION BY run, by_hour, layer), -1)
    )
    GROUP BY run, by_hour, layer
),

-- An expert has died if it has had no token since some step, where its share until then would have brought it 50.
last_used AS (
    SELECT run, step IS NULL AS by_hour, layer, expert, max(period) AS period, sum(tokens) AS tokens
    FROM load
    WHERE tokens > 0
    GROUP BY ALL
),
dead AS (
    SELECT
        run, 'dead_expert' AS kind, next_step AS step, layer, expert,
        tokens / picks_so_far * picks_since AS value,
        format('expert {} of layer {} got none of {:,} expected tokens', expert, layer, value::BIGINT) AS message
    FROM last_used
    JOIN (
        SELECT
            *, lead(step) OVER history AS next_step, sum(picks) OVER history AS picks_so_far,
            sum(picks) FILTER (arrived) OVER (history ROWS BETWEEN 1 FOLLOWING AND UNBOUNDED FOLLOWING) AS picks_since
        FROM layers
        WINDOW history AS (PARTITION BY run, by_hour, layer ORDER BY period)
    ) USING (run, by_hour, layer, period)
    WHERE value >= 50
),

missing AS (
    SELECT
        run, 'missing_routing' AS kind, step, missing_tokens::DOUBLE AS value,
        format('{:,} tokens ({:.2f}%) have no routing', missing_tokens, 100 * (1 - coverage)) AS message
    FROM steps
    WHERE missing_tokens > 0
)
SELECT run, kind, step, layer, expert, value, message
FROM (FROM collapsing UNION ALL BY NAME FROM dead UNION ALL BY NAME FROM missing);
