-- Where the run begins and ends, and up to where retention has left only its load.
SELECT
    own.*, expired_through, coalesce(expired_untimed, false) OR expired_through NOTNULL OR limited AS has_retention,
    first_capture, last_capture
FROM
    (SELECT min(step) AS first_step, max(step) AS last_step, bool_or(step IS NULL) AS has_stepless FROM steps WHERE run = $run) AS own,
    (SELECT max(step) AS expired_through, bool_or(step IS NULL) AS expired_untimed FROM internal.expired_steps WHERE run = $run),
    (SELECT coalesce(keep_for, keep_bytes) NOTNULL AS limited FROM main.upkeep WHERE run = $run),
    (SELECT min(first) AS first_capture, max(last) AS last_capture FROM internal.arrivals WHERE run = $run)
