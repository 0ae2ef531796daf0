-- A run's attempts, what its trainer logged, and its upkeep.

CREATE VIEW step_metrics WITH (DEFER_BINDING) AS SELECT run, attempt, step, name, value FROM internal.metrics;

-- An attempt's steps are superseded from the lowest that a later one went back to.
CREATE VIEW attempts WITH (DEFER_BINDING) AS
SELECT
    run, attempt, step AS from_step, rewound_at,
    min(step) OVER (PARTITION BY run ORDER BY attempt ROWS BETWEEN 1 FOLLOWING AND UNBOUNDED FOLLOWING) AS superseded_from,
    last_step, coalesce(requests, 0) AS requests, coalesce(superseded_requests, 0) AS superseded_requests
FROM internal.rewinds LEFT JOIN internal.attempt_totals USING (run, attempt);

-- A loop promises a pass `every` so many seconds. A single pass, or a loop that was stopped, promises none.
CREATE VIEW upkeep WITH (DEFER_BINDING) AS
SELECT
    run, succeeded_at, failed_at, error, every, keep_steps, keep_for, keep_bytes, dropped_through_step,
    coalesce(epoch(now()) - epoch(succeeded_at) > greatest(10 * every, 900), true) AND (every NOTNULL OR error NOTNULL) AS overdue
FROM internal.upkeep;

CREATE MACRO internal.spell(seconds) AS
CASE
    WHEN seconds < 7200 THEN format('{:.0f} minutes', seconds / 60)
    WHEN seconds < 172800 THEN format('{:.0f} hours', seconds / 3600)
    ELSE format('{:.0f} days', seconds / 86400)
END;
