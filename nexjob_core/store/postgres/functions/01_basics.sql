-- Every write is one call of one function, so a client that freezes is almost never holding a lock.
-- Locks are taken in one order: shared values, names, logs, segments, rows, keys, dedupe keys, dependencies and
-- counters; and sorted within each.
-- The rare race that this leaves raises serialization_failure or a deadlock, and the call is made again.

create or replace function nexjob_store.now(skew double precision) returns timestamptz
language sql as $$ select clock_timestamp() + skew * interval '1 second' $$;

create or replace function nexjob_store.epoch(at timestamptz) returns double precision
language sql stable as $$ select date_part('epoch', at) $$;

-- Which of a counter's rows this session adds to. Jobs' transactions that share a row must wait for each other.
create or replace function nexjob_store.stripe() returns integer
language sql stable as $$ select pg_backend_pid() % 16 $$;

create or replace function nexjob_store.end_of_ids() returns bigint
language sql immutable as $$ select 1::bigint << 62 $$;

create or replace function nexjob_store.job_types_of(of_app text) returns setof bigint
language sql stable as $$ select job_type from nexjob_store.job_types where app = of_app $$;

-- Priority and then place as one number, so that a claim can resume from it.
create or replace function nexjob_store.claim_order(priority integer, place bigint) returns bigint
language sql immutable as $$ select place - (priority::bigint << 50) $$;

-- The state of a job that is not being run.
create or replace function nexjob_store.unclaimed_state(waits boolean, run_at timestamptz, now timestamptz)
returns nexjob_store.state language sql immutable as $$
    select case
        when waits then 'waiting'::nexjob_store.state
        when run_at > now then 'scheduled'
        else 'enqueued'
    end
$$;

-- The rows of history that have these ids, so a shared row only for its last job. It is inlined where it is used.
create or replace function nexjob_store.finished(ids bigint[])
returns table (tid tid, id bigint, job_type bigint, state nexjob_store.state, holds_key boolean, members bigint[])
language sql stable as $$
    select job.*
    from (select distinct unnest(ids) as id) wanted
    cross join lateral (
        select ctid, id, job_type, state, holds_key, coalesce(member_ids, array[id]) from nexjob_store.history
        where job_type = (select job_type from nexjob_store.inputs where id = wanted.id) and id = wanted.id
        limit 1
    ) job
$$;

-- The row of history that a job has or shares. It is inlined where it is used.
create or replace function nexjob_store.history_of(of_type bigint, wanted bigint)
returns table (tid tid, job nexjob_store.history) language sql stable as $$
    select ctid, history from nexjob_store.history
    where job_type = of_type and id >= wanted and id < wanted + 256
        and (id = wanted or wanted = any (member_ids)) is true
    order by id limit 1
$$;

-- Rows are found by index and then changed by `ctid`, which spares a second descent and admits no bad plan.
-- One that another transaction changes in between is missed, and this then has the call made again.
create or replace function nexjob_store.expect(located bigint, changed bigint) returns void language plpgsql as $$
begin
    if changed < located then
        raise 'Another transaction has changed one of these jobs.' using errcode = 'serialization_failure';
    end if;
end $$;

-- Whatever the server's default, a commit must be on disk before a message is acknowledged.
create or replace function nexjob_store.commit_durably() returns void language plpgsql as $$
begin
    if current_setting('synchronous_commit') not in ('on', 'remote_apply') then
        perform set_config('synchronous_commit', 'on', true);
    end if;
end $$;

-- Locks the rows of these jobs, if they are unfinished. One that is replaced meanwhile is missed, so it looks again.
create or replace function nexjob_store.lock_jobs(ids bigint[]) returns tid[] language plpgsql as $$
declare
    located tid[];
    locked tid[] := '{}';
begin
    perform nexjob_store.make_rows(ids);
    loop
        located := array(select ctid from nexjob_store.live where id = any (ids) order by id);
        exit when located = locked;
        locked := array(select ctid from nexjob_store.live where ctid = any (located) order by id for update);
    end loop;
    return locked;
end $$;

-- The keys of the guards whose shared values have other versions. It is inlined where it is used.
create or replace function nexjob_store.stale_guards(guards jsonb) returns table (key text) language sql stable as $$
    select guard.key from jsonb_each_text(guards) guard
    where guard.value::bigint
        <> coalesce((select version from nexjob_store.shared_values where key = guard.key collate "C"), 0)
$$;

-- Returns a stale put's key. It raises instead only to undo an earlier put, since an error is logged.
create or replace function nexjob_store.put(puts jsonb, skew double precision) returns text language plpgsql as $$
declare
    put record;
    wrote boolean := false;
    now timestamptz := nexjob_store.now(skew);
begin
    perform nexjob_store.commit_durably();
    for put in
        select key, decode(value, 'base64') as value, expected, version
        from jsonb_to_recordset(puts) as p (key text, value text, expected bigint, version bigint)
        order by key collate "C"
    loop
        if put.value is null and put.expected = 0 then
            perform where not exists (select from nexjob_store.shared_values where key = put.key);
        elsif put.value is null then
            delete from nexjob_store.shared_values where key = put.key and version = coalesce(put.expected, version);
        elsif put.expected > 0 then
            update nexjob_store.shared_values set value = put.value, version = put.version, written_at = now
            where key = put.key and version = put.expected;
        else
            insert into nexjob_store.shared_values values (put.key, put.version, now, put.value)
            on conflict (key) do update set value = put.value, version = put.version, written_at = now
            where put.expected is null;
        end if;
        if not found and put.expected is not null then
            if wrote then
                raise 'The shared value % has changed.', put.key using errcode = 'NJ001';
            end if;
            return put.key;
        end if;
        wrote := true;
    end loop;
    return null;
end $$;
