-- Packs. Only three things are done to a job in one: it becomes ready, it is claimed, and it succeeds.
-- For all else its pack is first turned into rows of `live`. A job never goes the other way, so whoever looks
-- in `packs`, then in `held_packs` and then in `live` cannot miss it.

create or replace function nexjob_store.just(id bigint) returns int8range
language sql immutable as $$ select int8range(id, id + 1) $$;

-- The inputs of a set of jobs. It is inlined where it is used.
create or replace function nexjob_store.inputs_of(ids int8multirange) returns setof nexjob_store.inputs
language sql stable as $$
    select input.* from (select unnest(ids) as span) spans
    cross join lateral (select * from nexjob_store.inputs where id >= lower(span) and id < upper(span) offset 0) input
$$;

-- Turns the packs that hold any of these jobs into rows.
create or replace function nexjob_store.unpack(job_ids bigint[]) returns void language plpgsql as $$
declare
    blocks bigint[];
    wanted int8multirange;
begin
    select array_agg(nexjob_store.block(id)), range_agg(nexjob_store.just(id)) into blocks, wanted
    from unnest(job_ids) id where id < 9223372036854775807;
    if not exists (select from nexjob_store.packs where block = any (blocks) and (waiting && wanted or ready && wanted))
        and not exists (select from nexjob_store.held_packs where block = any (blocks) and ids && wanted)
    then
        return;
    end if;

    with pack as (
        delete from nexjob_store.packs where block = any (blocks) and (waiting && wanted or ready && wanted) returning *
    )
    insert into nexjob_store.live (id, line, place, turn, fence, run_at, state, priority, attempt, parked, lane, next, binding)
    select id, pack.line, id, nexjob_store.turn(priority, id), 0, run_at,
        nexjob_store.resting(waiting @> id, run_at, run_at), priority, 0, waiting @> id, lane, next, binding
    from pack, nexjob_store.inputs_of(waiting + ready);

    with pack as (delete from nexjob_store.held_packs where block = any (blocks) and ids && wanted returning *)
    insert into nexjob_store.live (
        id, line, place, turn, fence, run_at, state, priority, attempt, parked, lane, next, binding, started_at, worker
    )
    select id, pack.line, id, nexjob_store.turn(priority, id), fence, run_at, 'processing', priority, 1, false, lane, next,
        binding, started_at, worker
    from pack, nexjob_store.inputs_of(ids);
end $$;

-- Claims the jobs of the cuts, whose packs the caller has locked.
create or replace function nexjob_store.hold(cuts nexjob_store.cut[], claimer text, new_fence bigint, now timestamptz)
returns setof nexjob_store.claim language plpgsql as $$
begin
    return query
    with cut as materialized (
        select cut.*, pack.* from unnest(cuts) cut
        cross join lateral (
            select block, line, run_at, priority, has_lanes, binding, (waiting + ready) <@ cut.ids as is_whole
            from nexjob_store.packs where ctid = cut.tid limit 1
        ) pack
    ), emptied as (
        delete from nexjob_store.packs where ctid = any (array(select tid from cut where is_whole))
    ), lessened as (
        update nexjob_store.packs set waiting = waiting - ids, ready = ready - ids
        from cut where ctid = tid and not is_whole
    ), held as (
        insert into nexjob_store.held_packs
        select block, line, new_fence, run_at, now, priority, has_lanes, binding, claimer, ids from cut
    )
    select line, nexjob_store.turn(priority, upper(ids) - 1), binding, 1, null::bytea, false,
        greatest(date_part('epoch', now - run_at), 0), input.*
    from cut cross join lateral (
        select array_agg(id), array_agg(lane), array_agg(body), array_agg(envelope), array_agg(key)
        from nexjob_store.inputs_of(ids)
    ) input;
end $$;

-- Finishes each held pack whose jobs all have a plain success among the moves.
create or replace function nexjob_store.finish_packs(moves nexjob_store.moves, now timestamptz)
returns nexjob_store.moved language plpgsql as $$
declare
    job_ids bigint[] := moves.id;
    durations double precision[] := moves.duration;
    done nexjob_store.moved;
    kind record;
begin
    for kind in
        with pack as (
            delete from nexjob_store.held_packs
            where ctid = any (array(
                select unnest(array(
                    select ctid from nexjob_store.held_packs where block = won.block and fence = won.fence and ids <@ won.ids
                ))
                from (
                    select nexjob_store.block(id) as block, fence, range_agg(nexjob_store.just(id)) as ids
                    from (select unnest(job_ids) as id, unnest(moves.fence) as fence, unnest(moves.plain) as plain) m
                    where plain is not false
                    group by 1, 2
                ) won
            ))
            returning *
        ), finished as (
            insert into nexjob_store.history
            select upper(span) - 1, line, fence + 1, run_at, now, 'succeeded', priority, 1, started_at, binding, worker,
                null, null, null, upper(span) - lower(span) - 1
            from pack, unnest(ids) span
        )
        -- `width_bucket` is a binary search, which finds a job's position among the moves.
        select line, count(*), sum(durations[width_bucket(id, job_ids)]) as ran, sum(waited) as waited,
            range_agg(ids) filter (where id = lower(ids)) as ids, bool_or(has_lanes) as has_lanes
        from (select line, ids, has_lanes, greatest(date_part('epoch', started_at - run_at), 0) as waited from pack offset 0) pack,
            nexjob_store.members(ids)
        group by line
    loop
        done.count := coalesce(done.count, 0) + kind.count;
        done.ids := coalesce(done.ids, '{}') + kind.ids;
        done.counted := done.counted || (
            kind.line, date_trunc('minute', now, 'UTC'), 'succeeded', '', nexjob_store.shard(), kind.count, kind.ran, kind.waited
        )::nexjob_store.minutes;
        if kind.has_lanes then
            done.vacant := done.vacant || nullif(array(
                select (lane, id, next)::nexjob_store.spot from nexjob_store.inputs_of(kind.ids) where lane is not null
            ), '{}');
        end if;
    end loop;
    return done;
end $$;

-- Gives each of these jobs that shares a row of history a row of its own.
create or replace function nexjob_store.split_history(job_ids bigint[]) returns void language plpgsql as $$
begin
    with shared as (
        delete from nexjob_store.history
        where ctid = any (array(
            select job.ctid from unnest(job_ids) wanted
            cross join lateral (
                select ctid, id, earlier from nexjob_store.history
                where line = (select line from nexjob_store.inputs where id = wanted) and id >= wanted
                order by id limit 1
            ) job
            where earlier > 0 and id - earlier <= wanted
        ))
        returning *
    )
    insert into nexjob_store.history
    select generate_series(id - earlier, id), line, fence, run_at, finished_at, state, priority, attempt, started_at,
        binding, worker
    from shared;
end $$;
