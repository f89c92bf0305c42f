-- name: revive
select nexjob_store.revive(%s, %s::bigint[], %s)

-- name: release
select nexjob_store.release(%s, %s::bigint[], %s)

-- name: delete
select * from nexjob_store.delete(%s, %s::bigint[], %s)

-- name: purge
select * from nexjob_store.purge(%s, %s, %s, %s, %s, %s, %s)

-- name: tidy
select nexjob_store.tidy(%s, %s, %s, %s)

-- name: holders
select * from nexjob_store.holders(%s)

-- name: forget
with forgotten as (
    delete from nexjob_store.tokens
    where digest = any (array(
        select digest from nexjob_store.tokens where scope = %s and stored_at < to_timestamp(%s)
        order by stored_at limit %s
        for update skip locked
    ))
    returning 1
)
select count(*) from forgotten

-- name: records
select key, value, version, date_part('epoch', nexjob_store.now(%(skew)s) - written_at)
from nexjob_store.records
where starts_with(key, %(prefix)s)
order by key limit %(limit)s

-- name: stage
insert into nexjob_store.records
select cast(:prefix as text) || lpad(nextval('nexjob_store.stagings')::text, 19, '0'), 1, now(), cast(:value as bytea)
from nexjob_store.meta where store_id = :store

-- name: before_search
-- The planner takes a pack for thousands of jobs, and would spend a second on compiling a query of a millisecond.
select set_config('jit', 'off', true)

-- name: begin
begin isolation level read committed

-- name: before_moves
show transaction_isolation; savepoint nexjob_moves

-- name: evict
select pg_terminate_backend(pid, 1000) from pg_stat_activity
where datname = current_database() and starts_with(application_name, %s)

-- name: session
select current_setting('transaction_isolation'), pg_backend_pid()

-- name: has_schema
select exists (select from pg_tables where schemaname = 'nexjob_store' and tablename = 'meta')

-- name: schema_version
select version, oldest from nexjob_store.meta

-- name: lock_schema
set local idle_in_transaction_session_timeout = '30s';
select pg_advisory_xact_lock(hashtext('nexjob schema'))
