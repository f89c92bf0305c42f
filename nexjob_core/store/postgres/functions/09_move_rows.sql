-- Rows are found by index and then changed by `ctid`, which spares a second descent and admits no bad plan.
-- One that another transaction changes in between is missed, and `expect` then has the call made again.
create or replace function nexjob_store.expect(located bigint, changed bigint) returns void language plpgsql as $$
begin
    if changed < located then
        raise 'Another transaction has changed one of these jobs.' using errcode = 'serialization_failure';
    end if;
end $$;

-- Takes the rows out of `live`, and puts each where its move says.
create or replace function nexjob_store.make_moves(rows tid[], moves nexjob_store.moves, now timestamptz)
returns nexjob_store.moved language plpgsql as $$
declare
    done nexjob_store.moved;
begin
    with moved as (
        delete from nexjob_store.live job
        using (
            select unnest(rows) as tid, unnest(moves.state) as target, unnest(moves.attempt) as attempts,
                unnest(moves.duration) as duration, unnest(moves.delay) as delay,
                unnest(moves.report)::jsonb as report, unnest(moves.fence) as fence,
                unnest(moves.progress) as progress, unnest(moves.hold) as hold
        ) m
        where job.ctid = m.tid and job.fence = m.fence  -- older servers follow a `ctid` to a newer version
        returning id, line, place, turn, job.fence, run_at, state, priority, attempt, parked, lane, next,
            started_at, binding, worker, expires_at, awaits, tied,
            coalesce(m.progress, job.progress) as progress,
            coalesce(
                report #>> '{error,fingerprint}', case when target = 'enqueued' and attempts > 0 then cause end
            ) as cause,
            case when lane is not null then hold end as holds, target, attempts, duration, delay, report,
            lane is not null and target <> 'enqueued' and hold is null as leaves_lane
    ), went_back as (
        insert into nexjob_store.live
        select id, line, place, turn, fence + 1, due,
            case when holds then 'failed' else nexjob_store.resting(parked or awaits is not null, due, now) end,
            priority, attempts, parked, lane, next, started_at, binding, worker, expires_at, awaits, tied, progress,
            cause
        from moved, lateral (select now + coalesce(delay, 0) * interval '1 second' as due) due
        where target = 'enqueued' or holds
    ), finished as (
        insert into nexjob_store.history
        select id, line, fence + 1, run_at, now, target, priority, attempts, started_at, binding,
            worker, holds, progress, cause
        from moved where target <> 'enqueued'
    ), reported as (
        insert into nexjob_store.attempts
        select id, fence, now, started_at, attempt, worker, report from moved where report is not null
    )
    select count(*), range_agg(nexjob_store.just(id)), min(turn) filter (where target = 'enqueued'),
        array_agg((lane, place, next)::nexjob_store.spot) filter (where leaves_lane and not parked),
        array_agg(next) filter (where leaves_lane and parked),
        array_agg(id) filter (where tied and target <> 'enqueued'),
        array(
            select (
                line, date_trunc('minute', now, 'UTC'), target, coalesce(fingerprint, ''), nexjob_store.shard(),
                count(*), sum(duration),
                coalesce(date_part('epoch', sum(started_at - run_at)
                    filter (where state = 'processing' and started_at > run_at)), 0)
            )::nexjob_store.minutes
            from moved, lateral (select report #>> '{error,fingerprint}' as fingerprint) error
            where target <> 'enqueued' or fingerprint is not null
            group by line, target, coalesce(fingerprint, '')
        )
    into done
    from moved;
    return done;
end $$;

-- The same with less work, for moves that are all successes with no report and no progress.
create or replace function nexjob_store.make_successes(rows tid[], moves nexjob_store.moves, now timestamptz)
returns nexjob_store.moved language plpgsql as $$
declare
    done nexjob_store.moved;
begin
    with moved as (
        delete from nexjob_store.live job
        using (
            select unnest(rows) as tid, unnest(moves.fence) as fence, unnest(moves.attempt) as attempts,
                unnest(moves.duration) as duration
        ) m
        where job.ctid = m.tid and job.fence = m.fence
        returning id, line, place, job.fence, run_at, duration, priority, attempts, state, parked, lane, next,
            started_at, binding, worker, tied, progress
    ), finished as (
        insert into nexjob_store.history
        select id, line, fence + 1, run_at, now, 'succeeded', priority, coalesce(attempts, 1), started_at, binding,
            worker, null, progress
        from moved
    )
    select count(*), range_agg(nexjob_store.just(id)), null,
        array_agg((lane, place, next)::nexjob_store.spot) filter (where lane is not null and not parked),
        array_agg(next) filter (where parked),
        array_agg(id) filter (where tied),
        array(
            select (
                line, date_trunc('minute', now, 'UTC'), 'succeeded', '', nexjob_store.shard(),
                count(*), sum(duration),
                coalesce(date_part('epoch', sum(started_at - run_at)
                    filter (where state = 'processing' and started_at > run_at)), 0)
            )::nexjob_store.minutes
            from moved group by line
        )
    into done
    from moved;
    return done;
end $$;

-- Makes the moves that `done` lacks, and adds them to it.
create or replace function nexjob_store.move_rows(
    moves nexjob_store.moves, inout done nexjob_store.moved, now timestamptz
) language plpgsql as $$
declare
    rows tid[];
    located bigint;
    missing bigint[];
    more nexjob_store.moved;
begin
    for look in 1..2 loop
        select array_agg(ctid), count(ctid), array_agg(id) filter (where is_due and ctid is null)
        into rows, located, missing
        from (
            select id, fence, (done.ids @> id) is not true as is_due
            from (select unnest(moves.id) as id, unnest(moves.fence) as fence) m
        ) m
        left join lateral (
            select ctid from nexjob_store.live where is_due and state = 'processing' and id = m.id and fence = m.fence
            union all
            select ctid from nexjob_store.live
            where is_due and state <> 'processing' and state <> 'failed' and id = m.id and fence = m.fence
            limit 1
        ) job on true;
        exit when missing is null or look = 2;
        perform nexjob_store.unpack(missing);
    end loop;

    if moves.report is null and moves.progress is null and ('succeeded' = all (moves.state)) is not false then
        more := nexjob_store.make_successes(rows, moves, now);
    else
        more := nexjob_store.make_moves(rows, moves, now);
    end if;
    perform nexjob_store.expect(located, more.count);
    if more.loose is not null then
        perform nexjob_store.make_leads(array(select id from unnest(more.loose) id where not more.ids @> id));
        -- A head's `next` may have left with it.
        more.vacant := nullif(array(
            select (lane, place, case when not more.ids @> next then next end)::nexjob_store.spot
            from unnest(more.vacant)
        ), '{}');
    end if;
    more.count := more.count + coalesce(done.count, 0);
    more.ids := coalesce(more.ids + done.ids, more.ids, done.ids);
    more.vacant := done.vacant || more.vacant;
    more.counted := done.counted || more.counted;
    done := more;
end $$;
