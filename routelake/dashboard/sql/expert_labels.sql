SELECT value, tokens, share, lift
FROM label_specialization($run, $group{filters})
WHERE layer = $layer AND expert = $expert
ORDER BY share DESC, value
LIMIT 12
