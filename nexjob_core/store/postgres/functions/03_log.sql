-- The log. Only two things happen to an entry: it starts, and it succeeds at its first attempt. For all else it is
-- first spilled, which makes a row of it. No job goes the other way, and a key's rows come before its entries.

create or replace function name_hash(app text, name text) returns bigint
language sql immutable as $$ select hashtextextended(app || '/' || name, 0) $$;

-- The caller has the entries' lease, or else has locked their log and nobody has. A job that is `leaving` is about
-- to be cancelled or deleted before it has started, so its row takes no place in its key.
create or replace function spill(ids bigint[], leaving bigint[]) returns void language plpgsql as $$
declare
    spilled log_entry[];
    keys bigint[];
    heads bigint[];
begin
    select array_agg(entry), array_agg(id),
        array_agg(case when is_started or id not in (select unnest(leaving)) then order_hash end)
    into spilled, ids, keys from entries_of(ids) entry;
    heads := heads(ids, keys, lock_keys(keys));

    insert into live (
        id, job_type, place, claim_order, claim_token, run_at, state, priority, attempt, parked, order_hash,
        started_at, binding, worker, tenant
    )
    select id, job_type, id, claim_order(priority, id), claim_token, run_at,
        case when is_started then 'processing' else unclaimed_state(parked, run_at, run_at) end, priority,
        is_started::integer, parked, key, started_at, binding, worker, tenant
    from (
        select (entry).*, key, key is not null and (entry).id not in (select unnest(heads)) as parked
        from (select unnest(spilled) as entry, unnest(keys) as key) each offset 0
    ) entry cross join lateral (select job_type, priority, binding from logs where log = entry.log offset 0) its;

    merge into segments using (
        select first_id as id, ~bit_or(b'1'::bit(128) >> (id - first_id)::integer) as kept from unnest(spilled)
        group by first_id
    ) mask on first_id = id
    when matched and bit_count((unstarted | started) & kept) = 0 then delete
    when matched then update set unstarted = unstarted & kept, started = started & kept;
end $$;

-- Ends the leases of shards, each given with its log, which the caller has locked. The jobs that have started go on
-- as rows. It takes all the shards at once, so that it can lock their segments in the order in which a worker does.
create or replace function revoke(of_logs bigint[], shards integer[]) returns void language plpgsql strict as $$
declare
    -- The leased segments are a shard's first.
    first_ids bigint[] := array(
        select first_id from (select distinct unnest(of_logs), unnest(shards)) each (of_log, of_shard), lateral (
            select first_id from segments where log = of_log and shard = of_shard and first_id < coalesce((
                select first_id from segments where log = of_log and shard = of_shard and worker is null
                order by first_id limit 1
            ), 1::bigint << 62) offset 0
        ) segment
    );
begin
    perform from segments where first_id = any (first_ids) order by first_id for update;
    perform spill(array(select id from entries where first_id = any (first_ids) and is_started), null);
    update segments set worker = null, claim_token = null, touched_at = null where first_id = any (first_ids);
end $$;

-- It reads the keys' shards from end to end, so it is for what seldom happens.
create or replace function entries_of_keys(of_logs bigint[], keys bigint[]) returns table (id bigint)
language sql stable as $$
    select entry.id from unnest(of_logs) of_log cross join (
        select (key & 31)::integer as of_shard, array_agg(distinct key) as wanted from unnest(keys) key
        where key is not null group by 1
    ) shard cross join lateral (
        select id from segments, entries_in(segments)
        where segments.log = of_log and segments.shard = of_shard and order_hashes && wanted
            and order_hash = any (wanted) offset 0
    ) entry
$$;

-- Spills entries for a caller that has no lease. It must name each key's earlier entries too, or else be `leaving`.
create or replace function take_out(ids bigint[], leaving bigint[]) returns void language plpgsql as $$
begin
    perform pg_advisory_xact_lock(log) from (select distinct log from entries_of(ids) order by log) each;
    if found then
        perform revoke(array_agg(log), array_agg(shard)) from entries_of(ids) where is_leased;
        perform spill(ids, leaving);
    end if;
end $$;

-- Makes rows of these jobs, and unless they are `leaving`, of the entries before them in their keys.
create or replace function make_rows(ids bigint[], leaving bigint[]) returns void language plpgsql as $$
declare
    seen record;
begin
    select array_agg(distinct log) as logs, array_agg(order_hash) filter (where waits) as keys,
        max(id) filter (where waits) as last into seen
    from (select *, not is_started and id not in (select unnest(leaving)) as waits from entries_of(ids)) entry;
    if seen.logs is null then
        return;
    end if;
    perform take_out(ids || array(select id from entries_of_keys(seen.logs, seen.keys) where id < seen.last), leaving);
end $$;

-- Comes before jobs of these names are added to these keys, and spills the keys' entries from any other log.
-- The lock makes a log's ids rise in the order of commit, and keeps a new row and a new entry from missing each other.
create or replace function make_way(names jsonb, keys bigint[]) returns void language plpgsql as $$
declare
    each record;
    others bigint[];
begin
    for each in select name_hash(app, name), * from jsonb_populate_recordset(null::new_name, names) order by 1 loop
        perform case when each.log is null then pg_advisory_xact_lock_shared(each.name_hash)
            else pg_advisory_xact_lock(each.name_hash) end;
        others := others || array(
            select log from logs where name_hash = each.name_hash and log is distinct from each.log
                and (streams && each.streams) is not false
        );
    end loop;
    if others <> '{}' then
        perform take_out(array(select id from entries_of_keys(others, keys)), null);
    end if;
end $$;

-- Makes entries of the jobs that have a segment. `ids` are as drawn, and `stored` is negative for a duplicate.
create or replace function append(jobs new_jobs, ids bigint[], stored bigint[], now timestamptz) returns void
language plpgsql as $$
begin
    insert into logs as known
    select log, job_type, name_hash(app, name), priority, binding, streams
    from jsonb_populate_recordset(null::new_name, jobs.names) item
    where log is not null and not exists (select from logs where log = item.log and streams @> item.streams)
    on conflict (log) do update set streams = array(select distinct unnest(known.streams || excluded.streams));

    -- Another transaction may have drawn an id between two of ours. The segment is cut in two there.
    insert into segments
    select min(id), jobs.log[segment], now, jobs.shard[segment], jobs.largest_input[segment],
        array_agg(key order by id), array_agg(tenant order by id) filter (where tenant is not null),
        string_agg(is_stored::integer::text, '' order by id)::bit(128), 0::bit(128)
    from (
        select unnest(ids) as id, unnest(stored) > 0 as is_stored, unnest(jobs.order_hash) as key,
            unnest(jobs.segment) as segment, unnest(jobs.tenant) as tenant, generate_subscripts(ids, 1) as position
    ) job
    where segment is not null and id is not null
    group by segment, id - position having bool_or(is_stored);
end $$;
