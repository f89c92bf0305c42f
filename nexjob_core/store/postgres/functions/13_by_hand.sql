-- What an operator does to jobs: revive, release and delete.

-- Locks the app's failed jobs among these, and the rows with which they hold their lanes.
create or replace function nexjob_store.lock_failed(of_app text, ids bigint[])
returns bigint[] language plpgsql as $$
begin
    ids := array(
        select job.id
        from (
            select line, id from nexjob_store.finished(ids)
            where (line in (select nexjob_store.lines_of(of_app))) is true
            order by id
        ) wanted
        cross join lateral (
            select id from nexjob_store.history
            where line = wanted.line and id = wanted.id and (state = 'failed') is true
            for update
        ) job
    );
    perform nexjob_store.lock_jobs(ids);
    return ids;
end $$;

-- Takes locked rows out of the live table, and moves on or closes the lanes that they headed.
create or replace function nexjob_store.withdraw(rows tid[], skew double precision)
returns void language plpgsql as $$
declare
    vacant nexjob_store.spot[];
    nexts bigint[];
begin
    with gone as (delete from nexjob_store.live where ctid = any (rows) returning lane, place, next, parked)
    select array_agg((lane, place, null)::nexjob_store.spot) filter (where not parked), array_agg(next)
    into vacant, nexts
    from gone where lane is not null;
    perform nexjob_store.make_leads(nexts);
    perform nexjob_store.lock_lanes(array(select lane from unnest(vacant)));
    perform nexjob_store.pass_on(nexjob_store.close_if_empty(vacant), null, false, skew);
end $$;

create or replace function nexjob_store.revive(of_app text, ids bigint[], skew double precision)
returns bigint[] language plpgsql as $$
declare
    now timestamptz := nexjob_store.now(skew);
    lanes bigint[];
    opened bigint[];
    heads bigint[];
    digests bytea[];
    all_terms text[];
begin
    perform nexjob_store.commit_durably();
    select array_agg(id order by id), array_agg(lane order by id), array_agg(terms::text order by id),
        array_agg(decode(terms ->> 'digest', 'base64') order by id)
    into ids, lanes, all_terms, digests
    from (
        select input.* from unnest(nexjob_store.lock_failed(of_app, ids)) job (id)
        cross join lateral (select id, lane, terms from nexjob_store.inputs where id = job.id limit 1) input
    ) failed;
    opened := nexjob_store.lock_lanes(lanes);
    ids := nexjob_store.take_tokens(ids, null, digests, all_terms, now);
    heads := nexjob_store.heads(ids, lanes, opened);
    update nexjob_store.tokens set lapses_at = 'infinity'
    where digest = any (digests) and (job_id in (select unnest(ids))) is true;
    ids := array(select id from unnest(ids) id where id > 0);

    with failed as (
        delete from nexjob_store.history where ctid = any (array(select tid from nexjob_store.finished(ids)))
        returning *
    ), placed as (
        select failed.*, input.*, coalesce(hold.place, nextval('nexjob_store.ids')) as place, hold.next,
            coalesce(hold.parked, lane is not null and id not in (select unnest(heads))) as parked
        from (select * from failed order by id) failed
        cross join lateral (select lane, terms from nexjob_store.inputs where id = failed.id limit 1) input
        left join lateral (
            select place, parked, next from nexjob_store.live where state <> 'processing' and id = failed.id limit 1
        ) hold on true
    ), unheld as (
        delete from nexjob_store.live where state <> 'processing' and id = any (ids)
    ), added as (
        insert into nexjob_store.live
        select id, line, place, nexjob_store.turn(priority, place), fence + 1, now,
            nexjob_store.resting(parked, now, now), priority, 0, parked, lane, next, started_at, binding, worker,
            null, null, case when terms is not null then true end, progress
        from placed
    )
    insert into nexjob_store.totals as total
    select line, state, coalesce(cause, ''), nexjob_store.shard(), -count(*) from failed
    group by 1, 2, 3 order by 1, 2, 3
    on conflict on constraint totals_pkey do update set count = total.count + excluded.count;
    return ids;
end $$;

create or replace function nexjob_store.release(of_app text, ids bigint[], skew double precision)
returns integer language plpgsql as $$
declare
    holds tid[];
begin
    perform nexjob_store.commit_durably();
    ids := nexjob_store.lock_failed(of_app, ids);
    holds := nexjob_store.lock_jobs(ids);
    update nexjob_store.history set holds_key = null
    where ctid = any (array(select tid from nexjob_store.finished(ids) where holds_key));
    perform nexjob_store.withdraw(holds, skew);
    return cardinality(holds);
end $$;

create or replace function nexjob_store.delete(
    of_app text, ids bigint[], skew double precision, out count integer, out child_apps text[]
) language plpgsql as $$
declare
    rows tid[];
    unfinished bigint[];
    finished tid[];
begin
    perform nexjob_store.commit_durably();
    perform nexjob_store.lock_failed(of_app, ids);
    rows := nexjob_store.lock_jobs(ids);
    perform nexjob_store.split_history(ids);
    -- Of one moment, and without a job that has come to hold its lane since the locks were taken.
    select array_agg(ctid), coalesce(array_agg(id) filter (where state <> 'failed'), '{}'),
        array(
            select tid from nexjob_store.finished(ids)
            where (line in (select nexjob_store.lines_of(of_app))) is true
                and (holds_key is null or id in (select id from nexjob_store.live where ctid = any (rows)))
        )
    into rows, unfinished, finished
    from nexjob_store.live
    where ctid = any (rows) and (state <> 'processing' and line in (select nexjob_store.lines_of(of_app))) is true;

    perform nexjob_store.withdraw(rows, skew);
    child_apps := nexjob_store.untie(unfinished, nexjob_store.now(skew));
    perform nexjob_store.erase(unfinished);
    count := cardinality(unfinished) + nexjob_store.erase_finished(finished);
end $$;
