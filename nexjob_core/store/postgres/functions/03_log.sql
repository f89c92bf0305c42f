-- The log. Only two things happen to an entry: it starts, and it succeeds at its first attempt. For all else it is
-- first spilled, which makes a row of it. No job goes the other way, and a key's rows come before its entries.

create or replace function nexjob_store.name_hash(app text, name text) returns bigint
language sql immutable as $$ select hashtextextended(app || '/' || name, 0) $$;

-- The caller has the entries' lease, or else has locked their log and nobody has. A job that is `leaving` is about
-- to be cancelled or deleted before it has started, so its row takes no place in its key.
create or replace function nexjob_store.spill(ids bigint[], leaving bigint[]) returns void language plpgsql as $$
declare
    spilled nexjob_store.entries[];
    order_hashes bigint[];
    heads bigint[];
    emptied bigint[];
begin
    select array_agg(entry), array_agg(id),
        array_agg(case when is_started or id not in (select unnest(leaving)) then order_hash end)
    into spilled, ids, order_hashes
    from nexjob_store.entries_of(ids) entry;
    heads := nexjob_store.heads(ids, order_hashes, nexjob_store.lock_keys(order_hashes));

    insert into nexjob_store.live (
        id, job_type, place, claim_order, claim_token, run_at, state, priority, attempt, parked, order_hash,
        started_at, binding, worker, tenant
    )
    select id, job_type, id, nexjob_store.claim_order(priority, id), case when is_started then claim_token else 0 end,
        stored_at,
        case when is_started then 'processing' else nexjob_store.unclaimed_state(parked, stored_at, stored_at) end,
        priority, is_started::integer, parked, its_key, started_at, binding, case when is_started then worker end,
        tenant
    from (
        select (entry).*, its_key, its_key is not null and (entry).id not in (select unnest(heads)) as parked
        from (select unnest(spilled) as entry, unnest(order_hashes) as its_key) entry
        offset 0
    ) entry
    cross join lateral (select job_type, priority, binding from nexjob_store.logs where log = entry.log offset 0) log;

    with changed as (
        update nexjob_store.segments segment set unstarted = unstarted & (~gone), started = started & (~gone)
        from (
            select first_id, bit_or(b'1'::bit(128) >> (id - first_id)::integer) as gone from unnest(spilled)
            group by first_id
        ) mask
        where segment.first_id = mask.first_id
        returning segment.first_id, bit_count(unstarted | started) = 0 as is_empty
    )
    select array_agg(first_id) into emptied from changed where is_empty;
    delete from nexjob_store.segments where first_id = any (emptied);
end $$;

-- Ends the leases of shards, each given with its log, which the caller has locked. The jobs that have started go on
-- as rows. It takes all the shards at once, so that it can lock their segments in the order in which a worker does.
create or replace function nexjob_store.revoke(logs bigint[], shards integer[]) returns void language plpgsql as $$
declare
    first_ids bigint[];
begin
    -- The leased segments are a shard's first.
    first_ids := array(
        select first_id from unnest(logs, shards) wanted (of_log, of_shard) cross join lateral (
            select first_id from nexjob_store.segments
            where log = of_log and shard = of_shard and first_id < coalesce((
                select first_id from nexjob_store.segments where log = of_log and shard = of_shard and worker is null
                order by first_id limit 1
            ), nexjob_store.end_of_ids())
            offset 0
        ) segment
    );
    if first_ids = '{}' then
        return;
    end if;
    perform from nexjob_store.segments where first_id = any (first_ids) order by first_id for update;
    perform nexjob_store.spill(
        array(select id from nexjob_store.entries where first_id = any (first_ids) and is_started), null
    );
    update nexjob_store.segments set worker = null, claim_token = null, touched_at = null
    where first_id = any (first_ids);
end $$;

-- Spills entries for a caller that has no lease. It must name each key's earlier entries too, or else be `leaving`.
create or replace function nexjob_store.take_out(ids bigint[], leaving bigint[]) returns void language plpgsql as $$
begin
    perform pg_advisory_xact_lock(log) from (select distinct log from nexjob_store.entries_of(ids) order by log) logs;
    if found then
        perform nexjob_store.revoke(array_agg(log), array_agg(shard))
        from (select distinct log, shard from nexjob_store.entries_of(ids) where worker is not null) each;
        perform nexjob_store.spill(ids, leaving);
    end if;
end $$;

-- It reads the keys' shards from end to end, so it is for what seldom happens. It is inlined where it is used.
create or replace function nexjob_store.entries_of_keys(logs bigint[], order_hashes bigint[]) returns table (id bigint)
language sql stable as $$
    select entry.id
    from unnest(logs) of_log
    cross join (
        select (order_hash & 31)::integer as of_shard, array_agg(distinct order_hash) as keys
        from unnest(order_hashes) order_hash where order_hash is not null group by 1
    ) wanted
    cross join lateral (
        select first_id from nexjob_store.segments
        where log = of_log and shard = of_shard and segments.order_hashes && keys
        offset 0
    ) segment
    cross join lateral (
        select id from nexjob_store.entries where first_id = segment.first_id and order_hash = any (keys) offset 0
    ) entry
$$;

-- Makes rows of these jobs, and of the entries before them in their keys.
create or replace function nexjob_store.make_rows(ids bigint[]) returns void language plpgsql as $$
declare
    logs bigint[];
    order_hashes bigint[];
    last bigint;
begin
    select array_agg(distinct log), array_agg(order_hash) filter (where not is_started), max(id)
    into logs, order_hashes, last
    from nexjob_store.entries_of(ids);
    if logs is not null then
        perform nexjob_store.take_out(
            ids || array(select id from nexjob_store.entries_of_keys(logs, order_hashes) where id < last), null
        );
    end if;
end $$;

-- Comes before jobs are added to these keys. `names` has an item for each job's name, with their `streams` if all
-- have one, and the `log` that they go to, unless they are to be rows.
-- Entries of the keys in any other log are spilled.
-- The lock makes a log's ids rise in the order of commit, and keeps a new row and a new entry from missing each other.
create or replace function nexjob_store.make_way(names jsonb, order_hashes bigint[]) returns void language plpgsql as $$
declare
    each record;
    others bigint[];
begin
    for each in
        select nexjob_store.name_hash(app, name) as name_hash, log, streams
        from jsonb_to_recordset(names) as item (app text, name text, log bigint, streams bigint[])
        order by 1
    loop
        if each.log is null then
            perform pg_advisory_xact_lock_shared(each.name_hash);
        else
            perform pg_advisory_xact_lock(each.name_hash);
        end if;
        others := others || array(
            select log from nexjob_store.logs
            where name_hash = each.name_hash and log is distinct from each.log
                and (streams && each.streams) is not false
        );
    end loop;
    if others <> '{}' then
        perform nexjob_store.take_out(array(select id from nexjob_store.entries_of_keys(others, order_hashes)), null);
    end if;
end $$;

-- Makes entries of the jobs that have a segment. `ids` are as drawn, and `stored` is negative for a duplicate.
create or replace function nexjob_store.append(
    jobs nexjob_store.new_jobs, ids bigint[], stored bigint[], now timestamptz
) returns void language plpgsql as $$
begin
    insert into nexjob_store.logs as known
    select log, job_type, nexjob_store.name_hash(app, name), priority, binding, streams
    from jsonb_to_recordset(jobs.logs) as item (
        log bigint, job_type bigint, app text, name text, priority integer, binding text, streams bigint[]
    )
    where log is not null
        and not exists (select from nexjob_store.logs where log = item.log and streams @> item.streams)
    on conflict (log) do update set streams = array(select distinct unnest(known.streams || excluded.streams));

    -- Another transaction may have drawn an id between two of ours. The segment is cut in two there.
    insert into nexjob_store.segments
    select min(id), jobs.log[segment], now, jobs.shard[segment], jobs.largest_input[segment],
        array_agg(order_hash order by id), array_agg(tenant order by id) filter (where tenant is not null),
        string_agg(case when is_stored then '1' else '0' end, '' order by id)::bit(128), 0::bit(128)
    from (
        select unnest(ids) as id, unnest(stored) > 0 as is_stored, unnest(jobs.order_hash) as order_hash,
            unnest(jobs.segment) as segment, unnest(jobs.tenant) as tenant,
            generate_series(1, cardinality(ids)) as position
    ) job
    where segment is not null and id is not null
    group by segment, id - position
    having bool_or(is_stored);
end $$;
