-- Every write is one call of one function, so a client that freezes is almost never holding a lock.
-- Locks are taken in one order: shared values, names, logs, segments, rows, keys, dedupe keys, dependencies and
-- counters; and sorted within each. The rare race that this leaves raises serialization_failure or a deadlock,
-- and the call is made again.
--
-- A function in SQL that returns rows is inlined if it is called in `from`. Elsewhere it is planned at each call.
-- A `strict` function is skipped if it is given null, which is how an empty array usually comes.
-- Rows are often found by index and then changed by `ctid`, which spares a second descent and admits no bad plan.
-- `is true`, `limit 1` and `offset 0` keep the planner from choosing a join or an index that reads other jobs.
-- Frequent statements unnest their arrays in a select list, which is quicker than doing so in `from`.

create or replace function clock(skew float8) returns timestamptz
language sql as $$ select clock_timestamp() + skew * interval '1 second' $$;

create or replace function epoch(at timestamptz) returns float8
language sql stable as $$ select date_part('epoch', at) $$;

create or replace function job_types_of(of_app text) returns setof bigint
language sql stable as $$ select job_type from job_types where app = of_app $$;

-- Priority and then place as one number, so that a claim can resume from it.
create or replace function claim_order(priority integer, place bigint) returns bigint
language sql immutable as $$ select place - (priority::bigint << 50) $$;

create or replace function unclaimed_state(waits boolean, run_at timestamptz, now timestamptz) returns state
language sql immutable as $$
    select case when waits then 'waiting'::state when run_at > now then 'scheduled' else 'enqueued' end
$$;

-- The rows of history that have these ids, so a shared row only for its last job.
create or replace function finished(ids bigint[])
returns table (tid tid, id bigint, job_type bigint, state state, holds_key boolean, members bigint[])
language sql stable as $$
    select job.* from (select distinct unnest(ids) as id) wanted cross join lateral (
        select ctid, id, job_type, state, holds_key, coalesce(member_ids, array[id]) from history
        where job_type = (select job_type from inputs where id = wanted.id) and id = wanted.id limit 1
    ) job
$$;

-- The row of history that a job has or shares.
create or replace function history_of(of_type bigint, wanted bigint) returns table (tid tid, job history)
language sql stable as $$
    select ctid, history from history
    where job_type = of_type and id >= wanted and id < wanted + 256
        and (id = wanted or wanted = any (member_ids)) is true order by id limit 1
$$;

-- Whatever the server's default, a commit must be on disk before a message is acknowledged.
create or replace function commit_durably() returns text language sql as $$
    select case when current_setting('synchronous_commit') not in ('on', 'remote_apply')
        then set_config('synchronous_commit', 'on', true) end
$$;

-- The keys of the guards whose shared values have other versions.
create or replace function stale_guards(guards jsonb) returns setof text language sql stable as $$
    select key from jsonb_each_text(guards) guard
    where value::bigint <> coalesce((select version from shared_values where key = guard.key collate "C"), 0)
$$;

-- Returns a stale put's key. It raises instead only to undo an earlier put, since an error is logged.
create or replace function put(puts jsonb, skew float8) returns text language plpgsql strict as $$
declare
    put record;
    now timestamptz := clock(skew);
begin
    perform commit_durably();
    for put in
        select key, decode(value, 'base64') as value, expected, version,
            row_number() over (order by key collate "C") as nth
        from jsonb_to_recordset(puts) as item (key text, value text, expected bigint, version bigint) order by nth
    loop
        if put.value is null and put.expected = 0 then
            perform where not exists (select from shared_values where key = put.key);
        elsif put.value is null then
            delete from shared_values where key = put.key and version = coalesce(put.expected, version);
        elsif put.expected > 0 then
            update shared_values set value = put.value, version = put.version, written_at = now
            where key = put.key and version = put.expected;
        else
            insert into shared_values values (put.key, put.version, now, put.value) on conflict (key)
            do update set value = put.value, version = put.version, written_at = now where put.expected is null;
        end if;
        continue when found or put.expected is null;
        if put.nth > 1 then
            raise 'The shared value % has changed.', put.key using errcode = 'NJ001';
        end if;
        return put.key;
    end loop;
    return null;
end $$;

-- A count below zero is of jobs that have left the history, and one in the state `enqueued` is of retries.
create or replace function add_to_counters(counts job_count[], now timestamptz) returns void
language plpgsql strict as $$
declare
    kind job_count;
    minute timestamptz := date_trunc('minute', now, 'UTC');
    its_stripe integer := pg_backend_pid() % 16;  -- so that few sessions wait for the same row
begin
    if cardinality(counts) > 1 then
        counts := array(select each from unnest(counts) each order by each);
    end if;
    foreach kind in array counts loop
        insert into totals select kind.job_type, kind.state, kind.cause, its_stripe, kind.jobs
        where kind.state <> 'enqueued'
        on conflict on constraint totals_pkey do update set count = totals.count + kind.jobs;
        continue when kind.jobs < 0;
        insert into minutes values (kind.job_type, minute, kind.state, kind.cause, its_stripe, kind.jobs, kind.wait)
        on conflict on constraint minutes_pkey
        do update set count = minutes.count + kind.jobs, wait_seconds = minutes.wait_seconds + kind.wait;
    end loop;
end $$;
