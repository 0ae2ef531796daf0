FROM compare_layers($run, $other{filters})
ORDER BY layer
