-- A statement with `$1` goes straight to libpq, one with `%s` through psycopg, and `stage` through the user's driver.

-- name: info
select store_id, nexjob_store.epoch(nexjob_store.clock($1)), nexjob_store.epoch(pg_postmaster_start_time())
from nexjob_store.meta

-- name: notify
select pg_notify('nexjob', app) from jsonb_array_elements_text($1) app

-- name: body_sizes
select id, octet_length(body) from nexjob_store.inputs where id = any (%s::bigint[]) and body is not null

-- name: has_other_keys
select exists (
    select from nexjob_store.entries
    where log = %s and shard = any (%s::integer[]) and not is_leased
        and (order_hash is null or order_hash not in (select unnest(%s::bigint[])))
)

-- name: prune_dedupe_keys
with forgotten as (
    delete from nexjob_store.dedupe_keys
    where digest = any (array(
        select digest from nexjob_store.dedupe_keys where scope = %s and stored_at < to_timestamp(%s)
        order by stored_at limit %s
        for update skip locked
    ))
    returning 1
)
select count(*) from forgotten

-- name: shared_values
select key, value, version, date_part('epoch', nexjob_store.clock(%(skew)s) - written_at)
from nexjob_store.shared_values
where starts_with(key, %(prefix)s) and key >= %(first)s
order by key limit %(limit)s

-- name: staged
select key, (select value from nexjob_store.shared_values where key = staged.key), version, 0::float8
from (
    select key, version, sum(size) over (order by key) - size as before
    from (
        select key, version, octet_length(value) as size from nexjob_store.shared_values
        where starts_with(key, %(prefix)s) order by key limit %(limit)s
    ) sized
) staged
where before < %(max_bytes)s
order by key

-- name: owners
select digest, job_id from nexjob_store.dedupe_keys
where digest = any (%s::bytea[]) and (lapses_at <= nexjob_store.clock(%s)) is not true

-- name: stage
insert into nexjob_store.shared_values
select cast(:prefix as text) || lpad(nextval('nexjob_store.stagings')::text, 19, '0'), 1, now(), cast(:value as bytea)
from nexjob_store.meta where store_id = :store

-- name: before_search
-- The planner guesses far too many rows, and would spend a second on compiling a query of a millisecond.
select set_config('jit', 'off', true), set_config('work_mem', '64MB', true),
    set_config('search_path', 'nexjob_store, pg_temp', true)

-- name: begin
begin isolation level read committed

-- name: begin_for_handler
{begin}; show transaction_read_only

-- name: undo_settings
-- Behind PgBouncer, RESET ALL goes back to the settings of whichever client the session was first opened for.
reset session authorization; reset role; reset all; set client_encoding = 'utf8'; set application_name = <name>

-- name: clean_up
-- DISCARD ALL would drop our own plans too, and cannot share a round trip with the end of a transaction. Behind
-- PgBouncer, only the same round trip is sure to reach the same session.
{undo_settings}; close all; unlisten *; discard temp; discard sequences

-- name: before_result
-- The handler's deferred constraints and triggers run with its role and settings, and our statements with ours.
set constraints all immediate; {clean_up}; savepoint nexjob_result;
select current_setting('transaction_isolation'), current_setting('transaction_read_only')

-- name: end_session_locks
select exists (select from pg_prepared_statements where from_sql), pg_advisory_unlock_all()

-- name: roll_back
rollback; {clean_up}; {end_session_locks}

-- name: is_at_work
-- A session that waits for its client has either only just answered, or is sending more than the client has read.
select true from pg_stat_activity
where datname = current_database() and usename = session_user
    and (pid = %(pid)s or starts_with(application_name, %(name)s))
    and (
        wait_event_type is distinct from 'Client'
        or now() - state_change
            < %(deadline)s * interval '1 second' * case when wait_event = 'ClientWrite' then 12 else 0.5 end
    )

-- name: evict
select pg_terminate_backend(pid, 1000) from pg_stat_activity
where datname = current_database() and starts_with(application_name, %s)

-- name: session
select current_setting('transaction_isolation'), pg_backend_pid()

-- name: has_schema
select exists (select from pg_tables where schemaname = 'nexjob_store' and tablename = 'meta')

-- name: installed_functions
(
    select md5(string_agg(proname || pronargs || prosrc, '' order by proname, pronargs)) from pg_proc
    where pronamespace = 'nexjob_store'::regnamespace
)

-- name: schema_version
select version, oldest, case when split_part(stamp, ' ', 2) = {installed_functions} then split_part(stamp, ' ', 1) end
from nexjob_store.meta, obj_description('nexjob_store.meta'::regclass, 'pg_class') stamp

-- name: stamp_functions
do $$ begin
    execute format('comment on table nexjob_store.meta is %L', '<checksum> ' || {installed_functions});
end $$;

-- name: enter_schema
-- Not `set local`, which would do nothing if the script were run outside a transaction.
select set_config('nexjob.search_path', current_setting('search_path'), false); set search_path = nexjob_store, pg_temp;

-- name: leave_schema
select set_config('search_path', current_setting('nexjob.search_path'), false);

-- name: lock_schema
set local idle_in_transaction_session_timeout = '30s';
select pg_advisory_xact_lock(hashtext('nexjob schema'))

-- name: oldest_snapshot
-- Any role sees another's xmin, but only with pg_read_all_stats when its transaction began.
select holder, transactions, nexjob_store.epoch(since), cure
from (
    select format('session %%s of the role %%s', pid, usename)
            || coalesce(' (' || nullif(application_name, '') || ')', ''),
        greatest(age(backend_xmin), age(backend_xid)), xact_start, format('select pg_terminate_backend(%%s)', pid)
    from pg_stat_activity
    where (datname = current_database() or datname is null) and usename is not null and pid <> pg_backend_pid()
        and pid not in (select pid from pg_stat_progress_vacuum)
    union all
    select format('prepared transaction %%L', gid), age(transaction), prepared, format('rollback prepared %%L', gid)
    from pg_prepared_xacts where database = current_database()
    union all
    select 'replication slot ' || slot_name, age(xmin), null, format('select pg_drop_replication_slot(%%L)', slot_name)
    from pg_replication_slots
) held (holder, transactions, since, cure)
where transactions > 0
order by transactions desc, since limit 1
