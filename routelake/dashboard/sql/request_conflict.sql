SELECT start, stop, message FROM conflicts WHERE run = $run AND request_id = $request
