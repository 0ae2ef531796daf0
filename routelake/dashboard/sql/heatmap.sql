SELECT layer, expert, tokens, round(ratio, 4) AS ratio
FROM expert_totals($run{filters})
ORDER BY layer, expert
