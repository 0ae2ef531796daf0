FROM drift($run, $other, step_a := $step_a, step_b := $step_b{filters})
ORDER BY layer
