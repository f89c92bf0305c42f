-- Runs: the jobs that a claim takes from behind the heads that it has locked.

-- False if one is locked, or has changed since it was seen.
create or replace function nexjob_store.try_to_lock_packs(tids tid[]) returns boolean language plpgsql as $$
begin
    return tids <@ array(select ctid from nexjob_store.packs where ctid = any (tids) for update skip locked);
end $$;

-- Adds runs to cuts of heads, a job to each in turn, and locks their packs. Returns the cuts in order, or null
-- if a run that has room leads to a row.
create or replace function nexjob_store.with_packed_runs(
    cuts nexjob_store.cut[], grants nexjob_store.grant[], room integer
) returns nexjob_store.cut[] language plpgsql as $$
declare
    g nexjob_store.grant;
    own int8multirange;
    spare integer;
    runs nexjob_store.cut[];
    taken integer;
    meets_row boolean;
begin
    foreach g in array grants loop
        select range_agg(ids) into own from unnest(cuts)
        where (select line from nexjob_store.packs where ctid = tid) = g.line;
        continue when g.per_key = 1 or own is null;
        spare := least(room, g.most - (select count(*) from nexjob_store.members(own)));

        with recursive walk as (
            select id, lane, next, 1 as depth, null::tid as tid, true as fits
            from nexjob_store.inputs_of(own) where lane is not null
            union all
            select behind.id, lane, (select next from nexjob_store.inputs where id = behind.id), depth + 1,
                pack.tid, pack.line = g.line
            from walk
            cross join lateral (
                select coalesce(next, (select place from nexjob_store.successor(lane, walk.id))) as id offset 0
            ) behind
            left join lateral nexjob_store.waiting_pack(behind.id) pack on true
            where fits and depth < g.per_key and behind.id is not null
        ), cut as (
            select tid, range_agg(nexjob_store.just(id)) as ids, count(*)
            from (select tid, id from walk where fits and depth > 1 limit spare) job
            group by tid
        )
        select array_agg((tid, ids)::nexjob_store.cut), coalesce(sum(count), 0),
            case when coalesce(sum(count), 0) < spare then exists (select from walk where fits is null) end
        into runs, taken, meets_row
        from cut;
        if meets_row then
            return null;
        end if;
        -- A run with a hole in it would break the order, so they are taken whole or not at all.
        continue when not nexjob_store.try_to_lock_packs(array(select tid from unnest(runs)));
        cuts := cuts || runs;
        room := room - taken;
    end loop;
    return array(
        select (tid, range_agg(ids))::nexjob_store.cut from unnest(cuts) group by tid order by min(lower(ids))
    );
end $$;

-- Locks and returns up to so many rows that may run directly behind a head.
create or replace function nexjob_store.run_behind(head nexjob_store.live, most integer, now timestamptz)
returns tid[] language plpgsql as $$
declare
    run tid[];
    missing bigint[];
    their_packs tid[];
    reach integer := 1;
begin
    loop
        -- One statement, or a job that is unpacked in between would be found in neither place.
        select seen.tids, packed.ids, packed.tids into run, missing, their_packs
        from (
            select array_agg(ctid) filter (where unbroken) as tids,
                array(select unnest(array_agg(next) || head.next) except select unnest(array_agg(id))) as nexts,
                case when count(*) = most or not bool_and(unbroken) then max(place) else nexjob_store.end_of_ids() end
                    as horizon
            from (
                select *, bool_and(fits) over (order by place) as unbroken
                from (
                    select ctid, id, next, place,
                        line = head.line and state = 'waiting' and run_at <= now and awaits is null as fits
                    from nexjob_store.live where parked and lane = head.lane and place > head.place
                    order by place limit most
                ) behind
            ) behind
        ) seen
        -- Jobs that belong among these may still be in packs. It is not known how many each will bring.
        cross join lateral (
            select array_agg(id) as ids, array_agg(tid) as tids
            from (
                select id, tid
                from (
                    select unnest(nexts) as id
                    union all
                    (select id from nexjob_store.packed_leads(head.lane, head.place, horizon) limit reach)
                ) wanted, nexjob_store.waiting_pack(id)
                where id < horizon
                order by id limit reach
            ) job
        ) packed;
        exit when missing is null;
        if not nexjob_store.try_to_lock_packs(their_packs) then
            return null;
        end if;
        perform nexjob_store.unpack(missing);
        reach := least(reach * 2, most);
    end loop;
    -- A run with a hole in it would break the order, so it is taken whole or not at all.
    if run <@ array(select ctid from nexjob_store.live where ctid = any (run) for update skip locked) then
        return run;
    end if;
    return null;
end $$;

-- Locks and returns the rows that may run directly behind the `heads`.
create or replace function nexjob_store.followers(
    heads tid[], grants nexjob_store.grant[], room integer, now timestamptz
) returns tid[] language plpgsql as $$
declare
    g nexjob_store.grant;
    head nexjob_store.live;
    own nexjob_store.live[];
    spare integer;
    run tid[];
    taken tid[] := '{}';
begin
    foreach g in array grants loop
        continue when g.per_key = 1;
        select g.most - count(*), coalesce(array_agg(job order by turn) filter (
            where coalesce(next, (select place from nexjob_store.successor(job.lane, job.place))) is not null
        ), '{}')
        into spare, own
        from nexjob_store.live job where ctid = any (heads) and line = g.line;
        foreach head in array own loop
            exit when least(spare, room) = 0;
            run := coalesce(nexjob_store.run_behind(head, least(g.per_key - 1, spare, room), now), '{}');
            taken := taken || run;
            spare := spare - cardinality(run);
            room := room - cardinality(run);
        end loop;
    end loop;
    return taken;
end $$;
