FROM main.upkeep WHERE run = $run AND coalesce(succeeded_at, failed_at) NOTNULL
