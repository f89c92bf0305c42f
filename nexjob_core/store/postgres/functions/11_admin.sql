-- What an operator does to jobs: retry, unblock and delete.

-- Locks the app's failed jobs among these, and the rows with which they hold their keys.
create or replace function lock_failed(of_app text, ids bigint[], out failed bigint[], out holds tid[])
language plpgsql as $$
begin
    select array_agg(job.id) into failed from (
        select job_type, id from finished(ids) where (job_type in (select job_types_of(of_app))) is true order by id
    ) wanted cross join lateral (
        select id from history where job_type = wanted.job_type and id = wanted.id and (state = 'failed') is true
        for update
    ) job;
    holds := coalesce(lock_jobs(failed), '{}');
end $$;

-- Takes locked rows out of the live table, and passes on or closes the keys that they headed.
create or replace function withdraw(rows tid[], skew float8) returns void language plpgsql as $$
declare
    vacant vacancy[];
begin
    with gone as (delete from live where ctid = any (rows) returning order_hash, place, parked)
    select array_agg((order_hash, place)::vacancy) into vacant from gone where order_hash is not null and not parked;
    perform lock_keys(array(select order_hash from unnest(vacant)));
    perform advance_or_close(vacant, skew);
end $$;

create or replace function retry(of_app text, inout ids bigint[], skew float8) language plpgsql as $$
declare
    now timestamptz := clock(skew);
    its record;
    opened bigint[];
    heads bigint[];
    counts job_count[];
begin
    perform commit_durably();
    select array_agg(id) as ids, array_agg(order_hash) as keys, array_agg(dedupe_policy) as policies,
        array_agg(decode(dedupe_policy ->> 'digest', 'base64')) as digests
    into its from lock_failed(of_app, ids), lateral (select * from inputs where id = any (failed) order by id) input;
    -- A job that holds its key keeps its place. Any other goes behind the key's entries.
    perform make_way(jsonb_agg(distinct jsonb_build_object('app', app, 'name', name)), array_agg(order_hash))
    from finished(its.ids) job, lateral (select order_hash from inputs where id = job.id limit 1) input,
        lateral (select app, name from job_types where job_type = job.job_type limit 1) job_type
    where holds_key is null and order_hash is not null;
    opened := lock_keys(its.keys);
    ids := take_dedupe_keys(its.ids, null, its.digests, its.policies, now);
    heads := heads(ids, its.keys, opened);
    ids := array(select id from unnest(ids) id where id > 0);
    update dedupe_keys set lapses_at = 'infinity'
    where digest = any (its.digests) and (job_id in (select unnest(ids))) is true;

    with failed as (
        delete from history where ctid = any (array(select tid from finished(ids))) returning *
    ), placed as (
        select failed.*, input.*, coalesce(hold.place, nextval('ids')) as place,
            coalesce(hold.parked, order_hash is not null and id not in (select unnest(heads))) as parked
        from (select * from failed order by id) failed
        cross join lateral (select order_hash, dedupe_policy from inputs where id = failed.id limit 1) input
        left join lateral (select place, parked from live where id = failed.id limit 1) hold on true
    ), added as (
        insert into live
        select id, job_type, place, claim_order(priority, place), claim_token + 1, now,
            unclaimed_state(parked, now, now), priority, 0, parked, order_hash, started_at, binding, worker, null, null,
            nullif(dedupe_policy is not null, false), progress, null, tenant
        from placed on conflict (id) do update  -- the row with which it held its key
        set (claim_token, run_at, state, attempt, expires_at, awaits, has_dependencies, cause)
            = (excluded.claim_token, now, excluded.state, 0, null, null, excluded.has_dependencies, null)
    )
    select array(
        select (job_type, state, coalesce(cause, ''), -count(*), 0)::job_count from failed
        group by job_type, state, cause
    ) into counts;
    perform add_to_counters(counts, now);
end $$;

create or replace function unblock(of_app text, ids bigint[], skew float8) returns integer language plpgsql as $$
declare
    locked record := lock_failed(of_app, ids);
begin
    perform commit_durably();
    update history set holds_key = null
    where ctid = any (array(select tid from finished(locked.failed) where holds_key));
    perform withdraw(locked.holds, skew);
    return cardinality(locked.holds);
end $$;

create or replace function delete(of_app text, ids bigint[], skew float8, out count integer, out child_apps text[])
language plpgsql as $$
declare
    rows tid[];
    unfinished bigint[];
    finished tid[];
begin
    perform commit_durably();
    ids := array(select id from inputs where id = any (ids) and (job_type in (select job_types_of(of_app))) is true);
    perform take_out(ids, ids);
    perform lock_failed(of_app, ids);
    rows := lock_jobs(ids);
    perform split_history(ids);
    -- Of one moment, and without a job that has come to hold its key since the locks were taken.
    select array_agg(ctid), coalesce(array_agg(id) filter (where state <> 'failed'), '{}'), array(
        select tid from finished(ids) where holds_key is null or id in (select id from live where ctid = any (rows))
    )
    into rows, unfinished, finished from live where ctid = any (rows) and state <> 'processing';

    perform withdraw(rows, skew);
    child_apps := settle_dependencies(unfinished, clock(skew));
    perform erase(unfinished);
    count := cardinality(unfinished) + erase_finished(finished);
end $$;
