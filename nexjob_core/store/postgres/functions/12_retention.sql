create or replace function erase(ids bigint[]) returns void language plpgsql as $$
begin
    delete from inputs where id = any (ids);
    delete from attempts where job_id = any (ids);
end $$;

-- Gives a row of its own to each job that shares a row of history with one of these.
create or replace function split_history(job_ids bigint[]) returns void language plpgsql as $$
begin
    with shared as (
        delete from history where ctid = any (array(
            select tid from inputs, history_of(job_type, id) where id = any (job_ids) and (job).member_ids is not null
        )) returning *
    ), member as (
        select * from shared, rows from (unnest(member_ids), jsonb_array_elements(reports::jsonb)) each (member, report)
    ), reported as (
        insert into attempts select member, claim_token - 1, finished_at, started_at, attempt, worker, report
        from member where jsonb_typeof(report) = 'object'
    )
    insert into history
    select member, job_type, claim_token, run_at, finished_at, state, priority, attempt, started_at, binding, worker
    from member;
end $$;

-- Deletes rows of history with all that is kept of their jobs, and says how many were still there.
create or replace function erase_finished(rows tid[]) returns integer language plpgsql as $$
declare
    ids bigint[];
    counts job_count[];
begin
    with gone as (
        delete from history where ctid = any (rows)
        returning coalesce(member_ids, array[id]) as members, job_type, state, coalesce(cause, '') as cause
    )
    select array(select unnest(members) from gone), array(
        select (job_type, state, cause, -sum(cardinality(members)), 0)::job_count from gone
        group by job_type, state, cause
    ) into ids, counts;
    perform erase(ids);
    perform add_to_counters(counts, now());  -- last, because finishers wait for these rows
    return cardinality(ids);
end $$;

-- For jobs that have just finished. Those that share a row of history are all to be kept alike.
create or replace function discard(unwanted discards, refused bigint[]) returns void language plpgsql as $$
declare
    rows tid[];
    to_trim bigint[];
begin
    select array_agg(member), array_agg(tid) into to_trim, rows from finished(unwanted.to_trim), unnest(members) member
    where holds_key is null and id not in (select unnest(refused));
    update inputs set body = null, trimmed = true, envelope = rest.envelope
    from (select unnest(unwanted.to_trim) as id, unnest(unwanted.envelope) as envelope) rest
    where inputs.id = rest.id and rest.id in (select unnest(to_trim)) is true;
    update history set progress = null, reports = null
    where ctid = any (rows) and (progress is not null or reports is not null);
    delete from attempts where job_id = any (to_trim);
    perform erase_finished(array(
        select tid from finished(unwanted.to_drop) where holds_key is null and id not in (select unnest(refused))
    ));
end $$;

-- A job type's next rows of history past an id, with all that are in that state.
create or replace function stretch(of_type bigint, of_state state, after bigint, reach integer)
returns table (tid tid, id bigint, ids bigint[], state state, finished_at timestamptz, binding text, holds_key boolean)
language sql stable as $$
    (select ctid, id, member_ids, state, finished_at, binding, holds_key from history
        where of_state = 'succeeded' and job_type = of_type and id > after order by id limit reach)
    union all
    (select ctid, id, member_ids, state, finished_at, binding, holds_key from history
        where of_state <> 'succeeded' and state <> 'succeeded' and job_type = of_type
            and (state, id) > (of_state, after) and state <= of_state order by state, id limit reach)
$$;

-- Ids rise with the time of storing, so a pass ends at a job that was stored after the cutoff.
create or replace function purge(
    of_type bigint, of_state state, from_broker boolean, before float8, after bigint, most integer, reach integer,
    out count integer, out resume bigint
) language plpgsql as $$
declare
    cutoff timestamptz := to_timestamp(before);
    rows tid[];
    is_full boolean;
    too_large bigint;
begin
    loop
        select array_agg(tid) filter (where total <= most), max(id) filter (where total <= most), max(total) >= most,
            min(ids[1]) filter (where total > most and total = cardinality(ids))
        into rows, resume, is_full, too_large from (
            select tid, id, ids, sum(coalesce(cardinality(ids), 1)) over (order by id) as total from (
                select * from stretch(of_type, of_state, after, reach)
                where state = of_state and finished_at < cutoff and holds_key is null
                    and (from_broker is null or from_broker = (binding is not null)) limit most
            ) expired
        ) expired;
        exit when too_large is null;
        perform split_history(array[too_large]);
        after := least(after, too_large - 1);
    end loop;
    if is_full is not true then
        select id into resume from (select id from stretch(of_type, of_state, after, reach) offset reach - 1) last
        where (select created_at from inputs where id = last.id) < cutoff;
    end if;
    count := erase_finished(rows);
end $$;

-- Every poll reads the app's job types, so those that nothing refers to any more must go.
create or replace function prune_job_types(of_app text) returns void language plpgsql as $$
declare
    unused bigint[];
begin
    -- The first look is without the lock, which holds up every enqueue.
    for look in 1..2 loop
        unused := array(select its from job_types_of(of_app) its where not exists (
            select from minutes where job_type = its
            union all select from history where job_type = its
            union all select from logs join segments using (log) where job_type = its
            union all select from enqueued_kinds(its)
            union all select from live where state = 'scheduled' and job_type = its offset 0
        ));
        if unused <> '{}' then  -- no index has the other states by type
            unused := array(select unnest(unused) except select job_type from live where id > 0);
        end if;
        if unused = '{}' or not pg_try_advisory_xact_lock(name_hash(of_app, '')) then
            return;
        end if;
    end loop;
    delete from totals where job_type = any (unused);
    delete from logs where job_type = any (unused);
    delete from job_types where job_type = any (unused);
end $$;

create or replace function prune_expired(of_app text, before float8, most integer, skew float8) returns integer
language plpgsql as $$
declare
    now timestamptz := clock(skew);
    lapsed_keys integer;
    old_minutes integer;
begin
    delete from dedupe_keys where ctid = any (array(
        select ctid from dedupe_keys where app = of_app and lapses_at <= now
        order by lapses_at limit most for update skip locked
    ));
    get diagnostics lapsed_keys = row_count;
    delete from minutes where ctid = any (array(
        select past.ctid from job_types_of(of_app) its cross join lateral (
            select ctid from minutes where job_type = its and start < date_trunc('minute', to_timestamp(before), 'UTC')
            order by start limit most for update skip locked
        ) past limit most
    ));
    get diagnostics old_minutes = row_count;
    perform prune_job_types(of_app) where old_minutes < most;
    return lapsed_keys + old_minutes;
end $$;
