-- A table of query/tables.py, with a file for each run. The stated cardinality puts it on the build side of a join.
-- query/folders.py has the rows that are not `readable`.
--
-- Every view defers its binding, so that connecting lists no folder and reads no file.

CREATE VIEW internal.$name WITH (DEFER_BINDING) AS
SELECT * EXCLUDE (readable)
FROM read_parquet(
    'routelake://$name/*', hive_partitioning = true, hive_types = {'run': VARCHAR}, explicit_cardinality = 10_000
)
WHERE readable;
