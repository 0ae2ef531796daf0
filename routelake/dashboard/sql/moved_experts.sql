WITH a AS (FROM expert_totals($run, first_step := $step_a, last_step := $step_a, since := $since_a, until := $until_a{filters})),
b AS (FROM expert_totals($other, first_step := $step_b, last_step := $step_b, since := $since_b, until := $until_b{filters}))
SELECT layer, expert, round(a.ratio, 4) AS ratio_a, round(b.ratio, 4) AS ratio_b, round(b.ratio - a.ratio, 4) AS change
FROM a JOIN b USING (layer, expert)
WHERE true
    AND layer = $only_layer
ORDER BY abs(change) DESC, layer, expert
LIMIT 30
