-- The alerts about expert load. Load without a step is judged hour by hour.

-- `sizes` has run, by_hour, period and picks. The first requests of a step are no fair sample of it, so until a run is
-- finished its two newest steps have `arrived` only at three quarters of the usual size. Of an hour, a tenth will do.
CREATE MACRO internal.with_arrival(sizes) AS TABLE
SELECT
    sized.*,
    finished OR lead(period, 2) OVER history NOTNULL OR coalesce(
        picks >= if(by_hour, 0.1, 0.75) * list_median(list(picks) OVER (history ROWS BETWEEN 5 PRECEDING AND 1 PRECEDING)),
        true
    ) AS arrived
FROM query_table(sizes) AS sized JOIN internal.runs USING (run)
WINDOW history AS (PARTITION BY run, by_hour ORDER BY period);

CREATE MACRO internal.period_of(step, began_at) AS coalesce(step, epoch_us(began_at) // 3_600_000_000);

-- Each layer in each step, or in each hour.
CREATE VIEW internal.layer_periods WITH (DEFER_BINDING) AS
SELECT *, step IS NULL AS by_hour, internal.period_of(step, began_at) AS period
FROM (SELECT run, unnest(routelake_balance(run, internal.cell_filters(), 'period'), recursive := true) FROM internal.loaded);

-- A token is routed in every layer, so all layers of a period have the same picks.
CREATE VIEW internal.periods WITH (DEFER_BINDING) AS
WITH sizes AS NOT MATERIALIZED (
    SELECT run, step, began_at, by_hour, period, picks
    FROM internal.layer_periods JOIN internal.runs USING (run)
    WHERE layer = moe_layers[1]
)
FROM internal.with_arrival('sizes');

-- A layer uses exp(entropy) experts in effect: top_k if every token picks the same, and num_experts at most. It is
-- collapsing if it has lost 30% of the spread above top_k that it had in its first steps, or has a tenth of the range
-- left. A step with under 20 picks an expert is too small to judge.
CREATE VIEW internal.collapsing_layers WITH (DEFER_BINDING) AS
WITH judged AS (
    SELECT run, by_hour, period, num_experts, top_k
    FROM internal.periods JOIN internal.runs USING (run)
    WHERE arrived AND picks >= 20 * num_experts AND top_k < num_experts
),
histories AS (
    SELECT
        run, by_hour, layer, num_experts, top_k, max(period) AS newest, arg_max(exp(entropy), period) AS value,
        arg_min(exp(entropy), period, 5) AS firsts, if(count(*) >= 10, list_median(firsts), firsts[1]) AS at_first,
        list((period, exp(entropy))) AS history
    FROM internal.layer_periods JOIN judged USING (run, by_hour, period)
    GROUP BY run, by_hour, layer, num_experts, top_k
),
collapsing AS (
    SELECT
        *, top_k + greatest(0.7 * (at_first - top_k), 0.1 * (num_experts - top_k)) AS bound,
        coalesce(list_max([each[1] FOR each IN history IF each[2] >= bound]), -1) AS last_healthy
    FROM histories
    WHERE value < bound
)
SELECT
    run, 'collapsing_layer' AS kind, if(by_hour, NULL, began) AS step, layer, value,
    format('layer {} is down to {:.1f} of {} experts in effect, from {:.1f}', layer, value, num_experts, at_first) AS message,
    if(by_hour, NULL, newest) AS last_step, if(by_hour, to_timestamp(began * 3600), NULL) AS since
FROM (SELECT *, list_min([each[1] FOR each IN history IF each[1] > last_healthy]) AS began FROM collapsing);

-- An expert has died if it has had no token since some step, where its share until then would have brought it 50.
CREATE VIEW internal.dead_experts WITH (DEFER_BINDING) AS
WITH last_used AS (
    SELECT run, step IS NULL AS by_hour, internal.period_of(step, began_at) AS period, layer, expert, tokens
    FROM (SELECT run, unnest(routelake_idle(run), recursive := true) FROM internal.loaded)
)
SELECT
    run, 'dead_expert' AS kind, next_step AS step, layer, expert, tokens / picks_so_far * picks_since AS value,
    format('expert {} of layer {} got none of {:,} expected tokens', expert, layer, value::BIGINT) AS message,
    last_step, since
FROM last_used
JOIN (
    SELECT
        run, by_hour, period, lead(step) OVER history AS next_step, lead(began_at) OVER history AS since,
        max(step) OVER later AS last_step,
        sum(picks) OVER history AS picks_so_far, sum(picks) FILTER (arrived) OVER later AS picks_since
    FROM internal.periods
    WINDOW
        history AS (PARTITION BY run, by_hour ORDER BY period),
        later AS (PARTITION BY run, by_hour ORDER BY period ROWS BETWEEN 1 FOLLOWING AND UNBOUNDED FOLLOWING)
) USING (run, by_hour, period)
WHERE value >= 50;
