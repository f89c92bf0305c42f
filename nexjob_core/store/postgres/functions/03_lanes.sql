-- Order: opening and closing lanes, and finding the next job in each.

-- Locks the lanes, and returns those that it had to open. The caller gives each a head, or closes it.
create or replace function nexjob_store.lock_lanes(wanted bigint[]) returns bigint[] language plpgsql as $$
declare
    opened bigint[];
begin
    with made as (
        insert into nexjob_store.lanes
        select distinct lane from unnest(wanted) lane where lane is not null order by lane
        on conflict (lane) do update set lane = excluded.lane where false  -- locks without writing
        returning lane
    )
    select coalesce(array_agg(lane), '{}') into opened from made;
    return opened;
end $$;

-- Of the jobs, those that come first in a lane that was just opened. An opened lane with none is closed.
create or replace function nexjob_store.heads(ids bigint[], lanes bigint[], opened bigint[])
returns bigint[] language plpgsql as $$
declare
    heads bigint[];
    headed bigint[];
begin
    select array_agg(id), array_agg(lane) into heads, headed
    from (
        select lane, min(id) as id from (select unnest(ids) as id, unnest(lanes) as lane) job
        where id > 0 and (lane in (select unnest(opened))) is true
        group by lane
    ) head;
    if cardinality(opened) > coalesce(cardinality(headed), 0) then
        delete from nexjob_store.lanes where lane = any (array(select unnest(opened) except select unnest(headed)));
    end if;
    return heads;
end $$;

-- For the `next` jobs of those that have left out of turn. Unpacking them would lock packs before lanes.
create or replace function nexjob_store.make_leads(ids bigint[]) returns void language plpgsql as $$
begin
    update nexjob_store.inputs set lead = id
    where id = any (array(select id from unnest(ids) id, nexjob_store.waiting_pack(id)));
end $$;

-- The leads past a place that still wait in packs, in order. It is inlined where it is used.
create or replace function nexjob_store.packed_leads(of_lane bigint, after bigint, before bigint)
returns table (id bigint) language sql stable as $$
    select lead from nexjob_store.inputs
    where lane = of_lane and lead > after and lead < before and (select true from nexjob_store.waiting_pack(lead))
    order by lead
$$;

-- The place of the job behind one that has no `next`. It is a row or a lead, because a job that leaves from behind
-- the head makes a lead of its own `next`. It is inlined where it is used.
create or replace function nexjob_store.successor(of_lane bigint, after bigint) returns table (place bigint)
language sql stable as $$
    select coalesce(
        (select id from nexjob_store.packed_leads(of_lane, after, coalesce(place, nexjob_store.end_of_ids())) limit 1),
        place
    )
    from (
        -- Near places first: even to find one entry, a scan reads all in its range that share the page.
        (
            select place from nexjob_store.live
            where parked and lane = of_lane and place > after and place <= after + 4096
            order by place limit 1
        )
        union all
        (select place from nexjob_store.live where parked and lane = of_lane and place > after order by place limit 1)
        union all
        select null
        limit 1
    ) first_row
$$;

-- Fills in each spot's `next`, and sets apart those that have none.
-- This needs no lock on a lane: its places rise in the order of commit, so the first that shows is the first.
create or replace function nexjob_store.look_behind(inout vacant nexjob_store.spot[], out empty nexjob_store.spot[])
language plpgsql as $$
begin
    select array_agg((lane, place, next)::nexjob_store.spot) filter (where next is not null),
        array_agg((lane, place, next)::nexjob_store.spot) filter (where next is null)
    into vacant, empty
    from (
        select lane, place, coalesce(next, (select place from nexjob_store.successor(spot.lane, spot.place))) as next
        from unnest(vacant) spot offset 0
    ) spot;
end $$;

-- For lanes that are locked, so that nothing can be added to them. Closes the empty, and returns the others' spots.
create or replace function nexjob_store.close_if_empty(inout vacant nexjob_store.spot[]) language plpgsql as $$
declare
    empty nexjob_store.spot[];
begin
    select * into vacant, empty from nexjob_store.look_behind(vacant);
    delete from nexjob_store.lanes where lane = any (array(select lane from unnest(empty)));
end $$;
