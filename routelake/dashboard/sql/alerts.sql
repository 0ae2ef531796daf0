FROM alerts
WHERE true
    AND run = $run
ORDER BY run, kind, step DESC, layer, expert
