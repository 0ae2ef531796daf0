FROM requests WHERE run = $run AND request_id = $request
