WITH a AS (FROM expert_totals($run, first_step := $step_a, last_step := $step_a, since := $since_a, until := $until_a{filters})),
b AS (FROM expert_totals($other, first_step := $step_b, last_step := $step_b, since := $since_b, until := $until_b{filters}))
SELECT layer, internal.js(a.ratio / num_experts, b.ratio / num_experts) AS js_divergence
FROM a JOIN b USING (layer, expert), query_table(internal.checked({'run': $run, 'other': $other}, 'internal.runs'))
WHERE run = $run
GROUP BY layer
ORDER BY layer
