-- A line's packs that have ready jobs at or past a turn, in order. It is inlined where it is used.
create or replace function nexjob_store.ready_packs(of_line bigint, after bigint)
returns table (priority integer, ready int8multirange) language sql stable as $$
    select priority, ready from nexjob_store.packs
    where not isempty(ready) and line = of_line and turn >= nexjob_store.block_start(after)
    order by turn
$$;

-- Shares `room` among the grants, and between rows and packs, by looking ahead, so that a claim locks only
-- what it takes.
create or replace function nexjob_store.share(grants nexjob_store.grant[], room integer)
returns nexjob_store.grant[] language plpgsql as $$
declare
    g nexjob_store.grant := grants[1];
    has_rows boolean;
    has_packs boolean;
begin
    if cardinality(grants) = 1 then
        select exists (select from nexjob_store.live where state = 'enqueued' and line = g.line and turn >= g.after),
            exists (select from nexjob_store.ready_packs(g.line, g.after))
        into has_rows, has_packs;
        if not (has_rows and has_packs) then
            g.most_packed := has_packs::integer * least(g.most, room);
            g.most := has_rows::integer * least(g.most, room);
            return array[g];
        end if;
    end if;
    return array(
        select (
            line, queue, count(*) filter (where not packed), per_key, min(turn), count(*) filter (where packed)
        )::nexjob_store.grant
        from (
            select asked.*, job.*
            from unnest(grants) asked
            cross join lateral (
                (
                    select turn, false as packed from nexjob_store.live
                    where state = 'enqueued' and line = asked.line and turn >= asked.after
                    order by turn limit least(asked.most, room)
                )
                union all
                (
                    select nexjob_store.turn(priority, id), true
                    from nexjob_store.ready_packs(asked.line, asked.after), nexjob_store.members(ready)
                    limit least(asked.most, room)
                )
                order by turn limit least(asked.most, room)
            ) job
            order by row_number() over (partition by asked.queue order by job.turn), asked.queue
            limit room
        ) chosen
        group by line, queue, per_key
    );
end $$;

-- Locks the packs that the shares reach into.
create or replace function nexjob_store.cut_packs(shares nexjob_store.grant[]) returns nexjob_store.cut[]
language plpgsql as $$
begin
    return array(
        select (
            tid, (array_agg(ready) filter (where id = lower(ready)))[1] * multirange(int8range(null, max(id) + 1))
        )::nexjob_store.cut
        from unnest(shares) g
        cross join lateral (
            select ctid as tid, ready, id
            from (
                select ctid, ready from nexjob_store.packs
                where not isempty(ready) and line = g.line and turn >= nexjob_store.block_start(g.after)
                order by turn
                for update skip locked
            ) pack, nexjob_store.members(ready)
            limit g.most_packed
        ) job
        group by tid
    );
end $$;

-- A grant's `queue` is its rank among the queues, and `after` the turn at which to begin looking.
-- A stale guard gives one row, with no line, and with the guard's key as its binding.
create or replace function nexjob_store.claim(
    claimer text, new_fence bigint, asked jsonb, room integer, guards jsonb, skew double precision
) returns setof nexjob_store.claim language plpgsql as $$
declare
    now timestamptz := nexjob_store.now(skew);
    grants nexjob_store.grant[] := array(select g from jsonb_populate_recordset(null::nexjob_store.grant, asked) g);
    shares nexjob_store.grant[];
    g nexjob_store.grant;
    wants_packs boolean;
    cuts nexjob_store.cut[];
    with_runs nexjob_store.cut[];
    packed bigint[];
    taken tid[] := '{}';
    stale nexjob_store.claim;
begin
    -- Another claim locks a whole pack to take a part of it, so the rest is worth a short wait.
    for try in 1..20 loop
        shares := nexjob_store.share(grants, room);
        wants_packs := false;
        foreach g in array shares loop
            wants_packs := wants_packs or g.most_packed > 0;
            continue when g.most = 0;
            taken := taken || array(
                select ctid from nexjob_store.live where state = 'enqueued' and line = g.line and turn >= g.after
                order by turn limit g.most
                for update skip locked
            );
        end loop;
        exit when not wants_packs;
        cuts := nullif(nexjob_store.cut_packs(shares), '{}');
        exit when cuts is not null or taken <> '{}';
        perform pg_sleep(0.001);
    end loop;

    if jsonb_path_exists(asked, '$[*] ? (@.per_key > 1)') then
        packed := array(select id from unnest(cuts), nexjob_store.members(ids));
        room := room - cardinality(taken) - cardinality(packed);
        if room > 0 and cuts is not null and taken = '{}' then
            with_runs := nexjob_store.with_packed_runs(cuts, grants, room);
        end if;
        if with_runs is not null then
            cuts := with_runs;
        elsif room > 0 then
            taken := taken || nexjob_store.lock_jobs(packed);
            taken := taken || nexjob_store.followers(taken, grants, room, now);
            cuts := null;
        end if;
    end if;
    -- Only now, or a job that became ready after a record had changed could be taken.
    if guards is not null then
        stale.binding := (select key from nexjob_store.stale_guards(guards) limit 1);
        if stale.binding is not null then
            return next stale;
            return;
        end if;
    end if;

    perform nexjob_store.commit_durably();
    if cuts is not null then
        return query select * from nexjob_store.hold(cuts, with_runs is not null, claimer, new_fence, now);
    end if;
    if taken = '{}' then
        return;
    end if;
    return query
    with claimed as (
        update nexjob_store.live
        set state = 'processing', attempt = attempt + 1, fence = new_fence, worker = claimer,
            started_at = now, expires_at = case when expires_at <= now then expires_at end
        where ctid = any (taken)
        returning id, line, case when not parked then turn end as turn, attempt, lane, binding, place,
            progress, expires_at is not null as overdue, date_part('epoch', now - run_at) as waited
    )
    select line, turn, binding, attempt, progress, overdue, greatest(waited, 0),
        array[id], array[lane], array[body], array[envelope], array[key]
    from (select * from claimed order by place) job
    cross join lateral (select body, envelope, key from nexjob_store.inputs where id = job.id limit 1) input
    order by job.place;
end $$;
