-- Passing each lane on from one job to the next. Each step takes the spots whose `next` it can, and returns the rest.

-- Takes those that wait in packs: they become ready or, if the heir may run them, are claimed.
create or replace function nexjob_store.advance_packed(
    inout vacant nexjob_store.spot[], heir nexjob_store.heir, now timestamptz,
    out first_turn bigint, out claims nexjob_store.claim[]
) language plpgsql as $$
declare
    to_hold nexjob_store.cut[];
    to_ready nexjob_store.cut[];
    successors int8multirange;
    is_all boolean;
begin
    select array_agg((tid, ids)::nexjob_store.cut) filter (where is_heirs),
        array_agg((tid, ids)::nexjob_store.cut) filter (where not is_heirs),
        min(turn) filter (where not is_heirs), range_agg(ids), range_agg(ids) = range_agg(nexts)
    into to_hold, to_ready, first_turn, successors, is_all
    from (
        select nexjob_store.block(next) as block, range_agg(nexjob_store.just(next)) as nexts from unnest(vacant)
        group by 1 order by 1
    ) due
    left join lateral (
        select ctid as tid, turn, waiting * nexts as ids,
            (line = any (heir.lines) and not exists (select from nexjob_store.stale_guards(heir.guards))) is true
                as is_heirs
        from nexjob_store.packs where block = due.block and waiting && nexts
        order by turn  -- the index's order changes with each update, so two finishers would deadlock
        for update
    ) pack on true;
    if to_hold is not null then
        claims := array(select claim from nexjob_store.hold(to_hold, false, heir.worker, heir.fence, now) claim);
    end if;
    if to_ready is not null then
        update nexjob_store.packs set waiting = waiting - ids, ready = ready + ids
        from unnest(to_ready) where ctid = tid;
    end if;
    if is_all then
        vacant := null;
    elsif successors is not null then
        vacant := array(select spot from unnest(vacant) spot where not successors @> next);
    end if;
end $$;

-- Takes the rows that the heir may run: each goes from parked to claimed in one step.
create or replace function nexjob_store.hand_on(
    inout vacant nexjob_store.spot[], heir nexjob_store.heir, now timestamptz, out claims nexjob_store.claim[]
) language plpgsql as $$
begin
    with claimed as (
        update nexjob_store.live
        set state = 'processing', parked = false, attempt = attempt + 1, fence = heir.fence,
            worker = heir.worker, started_at = now, expires_at = case when expires_at <= now then expires_at end
        where ctid = any (array(
            select job.ctid from unnest(vacant) spot
            cross join lateral (
                select ctid from nexjob_store.live
                where parked and lane = spot.lane and place = spot.next
                    and (line = any (heir.lines) and state = 'waiting') is true and awaits is null and run_at <= now
                for update skip locked
            ) job
        ))
            and not exists (select from nexjob_store.stale_guards(heir.guards))
        returning id, line, attempt, lane, binding, progress, expires_at, run_at
    )
    select array_agg((
        line, null, binding, attempt, progress, expires_at is not null, date_part('epoch', now - run_at),
        array[id], array[lane], array[body], array[envelope], array[key]
    )::nexjob_store.claim)
    into claims
    from claimed
    cross join lateral (select body, envelope, key from nexjob_store.inputs where id = claimed.id limit 1) input;

    if cardinality(claims) = cardinality(vacant) then
        vacant := null;
    elsif claims is not null then
        vacant := array(select spot from unnest(vacant) spot where lane not in (select lanes[1] from unnest(claims)));
    end if;
end $$;

-- Takes any row, and makes it its lane's head.
create or replace function nexjob_store.advance(
    inout vacant nexjob_store.spot[], now timestamptz, out first_turn bigint
) language plpgsql as $$
declare
    advanced bigint[];
begin
    with heads as (
        update nexjob_store.live
        set parked = false,
            state = case
                when state >= 'processing' then state
                else nexjob_store.resting(awaits is not null, run_at, now)
            end
        where ctid = any (array(
            select (select ctid from nexjob_store.live where parked and lane = spot.lane and place = spot.next limit 1)
            from unnest(vacant) spot
        ))
        returning lane, turn
    )
    select array_agg(lane), min(turn) into advanced, first_turn from heads;
    if cardinality(advanced) = cardinality(vacant) then
        vacant := null;
    else
        vacant := array(select spot from unnest(vacant) spot where lane not in (select unnest(advanced)));
    end if;
end $$;

-- Gives each lane, whose head has left that spot, its next head. Returns the lowest turn that it may have enqueued,
-- and what it claimed for the heir.
create or replace function nexjob_store.pass_on(
    vacant nexjob_store.spot[], heir nexjob_store.heir, is_alone boolean, skew double precision,
    out first_turn bigint, out claims nexjob_store.claim[]
) language plpgsql as $$
declare
    now timestamptz;
    step record;
    empty nexjob_store.spot[];
begin
    while vacant is not null loop
        now := nexjob_store.now(skew);  -- only now, or a job that has just been stored would not be due yet
        if is_alone then
            -- Jobs that each commit alone, as in their own transactions, would queue for the lock on a pack.
            perform nexjob_store.unpack(array[(vacant[1]).next]);
        else
            step := nexjob_store.advance_packed(vacant, heir, now);
            vacant := step.vacant;
            first_turn := least(first_turn, step.first_turn);
            claims := claims || step.claims;
        end if;
        if vacant is not null and heir.worker is not null then
            step := nexjob_store.hand_on(vacant, heir, now);
            vacant := step.vacant;
            claims := claims || step.claims;
        end if;
        exit when vacant is null;
        step := nexjob_store.advance(vacant, now);
        first_turn := least(first_turn, step.first_turn);
        exit when step.vacant is null;

        -- These lanes' next jobs have left before their turn, or have been changed meanwhile.
        vacant := array(select (lane, place, null)::nexjob_store.spot from unnest(step.vacant));
        select * into vacant, empty from nexjob_store.look_behind(vacant);
        perform nexjob_store.lock_lanes(array(select lane from unnest(empty)));
        vacant := vacant || nexjob_store.close_if_empty(empty);
    end loop;
end $$;
