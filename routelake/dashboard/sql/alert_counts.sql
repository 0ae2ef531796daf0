SELECT run, kind, count(message) AS alerts
FROM runs
CROSS JOIN unnest([
    'collapsing_layer', 'dead_expert', 'missing_routing', 'stuck_rows', 'conflict', 'steps_went_back', 'rising_mismatch',
    'silent_writer', 'upkeep_overdue'
]) AS kinds(kind)
LEFT JOIN alerts USING (run, kind)
GROUP BY ALL
ORDER BY ALL
