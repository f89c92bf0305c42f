-- The order of rows. A key that has rows also has one in `order_keys`, which whoever adds to it locks first.

-- Locks the rows of these jobs, if they are unfinished. One that is replaced meanwhile is missed, so it looks again.
create or replace function lock_jobs(ids bigint[], out locked tid[]) language plpgsql strict as $$
begin
    perform make_rows(ids, null);
    loop
        locked := array(select ctid from live where id = any (ids) order by id for update);
        exit when locked = array(select ctid from live where id = any (ids) order by id);
    end loop;
end $$;

-- Locks the keys, and returns those that it had to open. The caller gives each a head, or closes it.
create or replace function lock_keys(wanted bigint[], out opened bigint[]) language plpgsql strict as $$
begin
    with made as (
        insert into order_keys select distinct key from unnest(wanted) key where key is not null order by key
        on conflict (order_hash) do update set order_hash = excluded.order_hash where false  -- locks without writing
        returning order_hash
    )
    select array_agg(order_hash) into opened from made;
end $$;

-- Of the jobs, those that come first in a key that was just opened. An opened key with none is closed.
create or replace function heads(ids bigint[], keys bigint[], opened bigint[], out heads bigint[])
language plpgsql strict as $$
begin
    with head as (
        select key, min(id) as id from (select unnest(ids), unnest(keys)) job (id, key)
        where id > 0 and (key in (select unnest(opened))) is true group by key
    ), closed as (
        delete from order_keys where order_hash = any (array(select unnest(opened) except select key from head))
    )
    select array_agg(id) into heads from head;
end $$;

-- The key's next row. It needs no lock on the key: places rise in the order of commit, so the first to show is first.
create or replace function successor(key bigint, after bigint) returns table (tid tid) language sql stable as $$
    -- Near places first: even to find one entry, a scan reads all in its range that share the page.
    (select ctid from live where parked and order_hash = key and place > after and place <= after + 4096
        order by place limit 1)
    union all
    (select ctid from live where parked and order_hash = key and place > after order by place limit 1)
    limit 1
$$;

-- Makes each key's next row its head. Returns the keys that got none, and lowers `first_order` to that of the heads.
create or replace function advance(inout vacant vacancy[], inout first_order bigint, skew float8) language plpgsql as $$
declare
    now timestamptz := clock(skew);  -- only now, or a job that has just been stored would not be due yet
begin
    with head as (
        update live set parked = false,
            state = case when state < 'processing' then unclaimed_state(awaits is not null, run_at, now) else state end
        where ctid = any (array(select tid from unnest(vacant), successor(order_hash, place)))
        returning order_hash, claim_order
    )
    select (select array_agg(each) from unnest(vacant) each where order_hash not in (select order_hash from head)),
        least(first_order, min(claim_order))
    into vacant, first_order from head;
end $$;

-- For keys that are locked, so that nothing can be added to them: gives each its next head, or closes it.
create or replace function advance_or_close(vacant vacancy[], skew float8, out first_order bigint)
language plpgsql strict as $$
begin
    while exists (select from unnest(vacant), successor(order_hash, place)) loop
        select * into vacant, first_order from advance(vacant, first_order, skew);
    end loop;
    delete from order_keys where order_hash = any (array(select order_hash from unnest(vacant)));
end $$;
