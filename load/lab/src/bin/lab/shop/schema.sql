CREATE TABLE orders AS
SELECT id, id % 1000 AS customer, 100 + id % 9900 AS cents
FROM generate_series(0, 19999) AS id;
ALTER TABLE orders ADD PRIMARY KEY (id);
CREATE INDEX ON orders (customer);

CREATE TABLE uploads (id bigserial PRIMARY KEY, content bytea NOT NULL);

-- The data fits in memory. Queries sleep in place of reading a disk, so that they hold their
-- connection and leave the processor to Envoy.
CREATE TABLE disk AS SELECT 1.0::float8 AS slowdown;
CREATE FUNCTION wait_for_disk(seconds float8) RETURNS void LANGUAGE sql
AS 'SELECT pg_sleep(seconds * slowdown) FROM disk';

ANALYZE;
