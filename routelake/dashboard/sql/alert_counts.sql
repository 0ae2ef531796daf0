SELECT run, kind, count(message) AS alerts
FROM runs
CROSS JOIN (VALUES ('collapsing_layer'), ('dead_expert'), ('missing_routing')) AS kinds(kind)
LEFT JOIN alerts USING (run, kind)
GROUP BY ALL
ORDER BY ALL
