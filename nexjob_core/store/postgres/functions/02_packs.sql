-- Packs. Only three things happen to a job in one: it becomes ready, it is claimed, and it succeeds.
-- For all else its pack is first turned into rows of `live`. A job never goes the other way, so whoever looks
-- in `packs`, then in `held_packs` and then in `live` cannot miss it.

create or replace function nexjob_store.just(id bigint) returns int8range
language sql immutable as $$ select int8range(id, id + 1) $$;

-- It is inlined where it is used.
create or replace function nexjob_store.inputs_of(ids int8multirange) returns setof nexjob_store.inputs
language sql stable as $$
    select input.* from (select unnest(ids) as span) spans
    cross join lateral (select * from nexjob_store.inputs where id >= lower(span) and id < upper(span) offset 0) input
$$;

-- The pack in which a job waits, if there is one. It is inlined where it is used.
create or replace function nexjob_store.waiting_pack(id bigint) returns table (tid tid, line bigint)
language sql stable as $$
    select ctid, line from nexjob_store.packs where block = nexjob_store.block(id) and waiting @> id limit 1
$$;

-- Locks all the held packs of claims that took runs. A run may cross them, so they end or are unpacked together.
create or replace function nexjob_store.lock_runs(fences bigint[]) returns tid[] language plpgsql as $$
begin
    return array(
        select ctid from nexjob_store.held_packs where behind is not null and fence = any (fences)
        order by fence, ctid
        for update
    );
end $$;

-- Turns the packs that have any of these jobs into rows.
create or replace function nexjob_store.unpack(job_ids bigint[]) returns void language plpgsql as $$
declare
    blocks bigint[];
    wanted int8multirange;
    lone tid[];
    fences bigint[];
    runs tid[];
begin
    select array_agg(nexjob_store.block(id)), range_agg(nexjob_store.just(id)) into blocks, wanted
    from unnest(job_ids) id where id < nexjob_store.end_of_ids();

    if exists (
        select from nexjob_store.packs where block = any (blocks) and (waiting && wanted or ready && wanted)
    ) then
        with pack as (
            delete from nexjob_store.packs where block = any (blocks) and (waiting && wanted or ready && wanted)
            returning *
        )
        insert into nexjob_store.live (
            id, line, place, turn, fence, run_at, state, priority, attempt, parked, lane, next, binding
        )
        select id, pack.line, id, nexjob_store.turn(priority, id), 0, run_at,
            nexjob_store.resting(waiting @> id, run_at, run_at), priority, 0, waiting @> id, lane, next, binding
        from pack, nexjob_store.inputs_of(waiting + ready);
    end if;

    select array_agg(ctid) filter (where behind is null), array_agg(fence) filter (where behind is not null)
    into lone, fences
    from nexjob_store.held_packs where block = any (blocks) and ids && wanted;
    if fences is not null then
        runs := nexjob_store.lock_runs(fences);
    elsif lone is null then
        return;
    end if;
    with pack as (delete from nexjob_store.held_packs where ctid = any (lone || runs) returning *)
    insert into nexjob_store.live (
        id, line, place, turn, fence, run_at, state, priority, attempt, parked, lane, next, binding, started_at, worker
    )
    select id, pack.line, id, nexjob_store.turn(priority, id), fence, run_at, 'processing', priority, 1,
        (behind @> id) is true, lane, next, binding, started_at, worker
    from pack, nexjob_store.inputs_of(ids);
end $$;

-- A transaction of its own, for a caller whose next would otherwise lock packs before lanes. The jobs may be being
-- finished at this moment, so it gives way, and says so, rather than wait for a deadlock to be found.
create or replace function nexjob_store.try_to_unpack(job_ids bigint[]) returns boolean language plpgsql as $$
begin
    set local lock_timeout = '20ms';
    perform nexjob_store.unpack(job_ids);
    return true;
exception when lock_not_available then
    return false;
end $$;

-- Claims the jobs of the cuts, whose packs the caller has locked. With runs, those that wait stay behind their heads.
create or replace function nexjob_store.hold(
    cuts nexjob_store.cut[], has_runs boolean, claimer text, new_fence bigint, now timestamptz
) returns setof nexjob_store.claim language plpgsql as $$
begin
    return query
    with cut as materialized (
        select cut.*, pack.* from unnest(cuts) cut
        cross join lateral (
            select block, line, run_at, priority, has_lanes, binding, waiting <@ ids and ready <@ ids as is_whole,
                case when has_runs then waiting * ids end as behind
            from nexjob_store.packs where ctid = tid limit 1
        ) pack
    ), emptied as (
        delete from nexjob_store.packs where ctid = any (array(select tid from cut where is_whole))
    ), lessened as (
        update nexjob_store.packs
        set waiting = case when waiting && ids then waiting - ids else waiting end, ready = ready - ids
        from cut where ctid = tid and not is_whole
    ), held as (
        insert into nexjob_store.held_packs
        select block, line, new_fence, run_at, now, priority, has_lanes, binding, claimer, ids, behind from cut
    )
    select line, case when not has_runs then nexjob_store.turn(priority, upper(ids) - 1) end, binding, 1, null::bytea,
        false, greatest(date_part('epoch', now - run_at), 0), input.*
    from cut cross join lateral (
        select array_agg(id), array_agg(lane), array_agg(body), array_agg(envelope), array_agg(key)
        from nexjob_store.inputs_of(ids)
    ) input;
end $$;

-- Finishes each held pack whose jobs all have a plain move.
create or replace function nexjob_store.finish_packs(moves nexjob_store.moves, now timestamptz)
returns nexjob_store.moved language plpgsql as $$
declare
    job_ids bigint[] := moves.id;
    durations double precision[] := moves.duration;
    won tid[];
    fences bigint[];
    runs tid[];
    keyed int8multirange;
    done nexjob_store.moved;
    kind record;
begin
    select array_agg(pack.ctid), array_agg(fence) filter (where behind is not null) into won, fences
    from (
        select nexjob_store.block(id) as block, fence, range_agg(nexjob_store.just(id)) as ids
        from (select unnest(job_ids) as id, unnest(moves.fence) as fence, unnest(moves.plain) as plain) move
        where plain is not false
        group by 1, 2
    ) plain
    cross join lateral (
        select ctid, behind from nexjob_store.held_packs
        where block = plain.block and fence = plain.fence and ids <@ plain.ids
        offset 0
    ) pack;
    if fences is not null then
        runs := nexjob_store.lock_runs(fences);
        if not runs <@ won then
            won := array(select unnest(won) except select unnest(runs));
        end if;
    elsif won is null then
        return null;
    end if;

    for kind in
        with pack as (
            delete from nexjob_store.held_packs where ctid = any (won)
            returning *, greatest(date_part('epoch', started_at - run_at), 0) as waited
        ), finished as (
            insert into nexjob_store.history
            select upper(span) - 1, line, fence + 1, run_at, now, 'succeeded', priority, 1, started_at, binding, worker,
                null, null, null, upper(span) - lower(span) - 1
            from pack, unnest(ids) span
        )
        -- `width_bucket` is a binary search, which finds a job's position among the moves.
        select line, count(*), sum(durations[width_bucket(id, job_ids)]) as ran, sum(waited) as waited,
            range_agg(ids) filter (where id = lower(ids)) as ids, bool_or(has_lanes) as has_lanes
        from pack, nexjob_store.members(ids)
        group by line
    loop
        done.count := coalesce(done.count, 0) + kind.count;
        done.ids := coalesce(done.ids + kind.ids, kind.ids);
        done.counted := done.counted || (
            kind.line, date_trunc('minute', now, 'UTC'), 'succeeded', '', nexjob_store.shard(),
            kind.count, kind.ran, kind.waited
        )::nexjob_store.minutes;
        if kind.has_lanes then
            keyed := coalesce(keyed + kind.ids, kind.ids);
        end if;
    end loop;

    if keyed is not null then
        select array_agg((lane, id, next)::nexjob_store.spot) into done.vacant
        from nexjob_store.inputs_of(keyed) where lane is not null;
    end if;
    if fences is not null then  -- a run leaves only the spot of its last job
        select array_agg(spot) into done.vacant
        from (select distinct on (lane) spot from unnest(done.vacant) spot order by lane, place desc) last;
    end if;
    return done;
end $$;
