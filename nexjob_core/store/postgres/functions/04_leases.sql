-- What a worker does with the log: it leases shards, and records what starts and what succeeds.

-- A shard's first segment, which says whose the shard is.
create or replace function first_segment(of_log bigint, of_shard integer) returns setof segments
language sql stable as $$ select * from segments where log = of_log and shard = of_shard order by first_id limit 1 $$;

-- The shards to revoke, to make `lessee` level with the worker that has the most shards with a backlog.
create or replace function shards_to_level(of_log bigint, lessee text, now timestamptz) returns integer[]
language sql stable as $$
    select nullif(backlogged[:(lead / 2)::integer], '{}') from (
        select array_agg(shard order by shard) filter (where stored_at < now - interval '0.1 seconds') as backlogged,
            count(*) - coalesce(sum(count(*)) filter (where worker = lessee) over (), 0) as lead
        from generate_series(0, 31) number, first_segment(of_log, number) where worker is not null
        group by worker order by count(*) desc limit 1
    ) busiest
$$;

-- Leases the oldest segments of these shards, up to the one that makes `most` entries. For a shard that the caller
-- has leased, `tokens` has its claim token and `afters` the last segment. Returns null if the log is locked.
create or replace function lease(
    of_log bigint, lessee text, new_token bigint, shards integer[], tokens bigint[], afters bigint[], most integer,
    may_take_over boolean, lapse float8, skew float8, out leased text
) language plpgsql as $$
declare
    now timestamptz := clock(skew);
    reach integer := greatest(most / 128, 8);
    levelled integer[];
    chosen record;
begin
    if not pg_try_advisory_xact_lock(of_log) then
        return;
    end if;
    set local synchronous_commit = off;  -- a lease that is lost in a crash only fails the next write
    if may_take_over then
        levelled := shards_to_level(of_log, lessee, now);
        perform revoke(array_agg(of_log), levelled) from unnest(levelled);
    end if;

    with asked as materialized (
        select shard, token, after,
            -- The last segment is looked at, since a crash may have undone the lease of that and not of the first.
            token is not null and token = (
                select claim_token from segments where log = of_log and shard = first.shard and first_id <= after
                order by first_id desc limit 1
            ) is true as is_ours,
            -- A second revoking would lock segments out of order, so after one, lapses wait for the next call.
            case when worker is not null then
                levelled is null and (worker = lessee or touched_at < now - lapse * interval '1 second')
            end as has_lapsed
        from unnest(shards, tokens, afters) each (number, token, after), first_segment(of_log, number) first
    ), next as (
        select first_id, shard, depth, has_lapsed and not is_ours as is_taken_over,
            case when is_ours then token else new_token + shard end as token,
            sum(size) over (order by first_id) - size as before
        from asked cross join lateral (
            select first_id, bit_count(unstarted) as size, row_number() over (order by first_id) as depth from segments
            where log = of_log and shard = asked.shard and first_id > case when is_ours then after else 0 end
            order by first_id limit reach
        ) segment
        where is_ours or has_lapsed is not false
    )
    select array_agg(first_id) as first_ids, array_agg(token) as tokens,
        array_agg(distinct shard) filter (where is_taken_over) as lapsed,
        count(*) < (select count(*) from next) or (max(depth) = reach) is true as has_more,
        exists (select from asked where not is_ours and not has_lapsed) as is_shared
    into chosen from next where before < most;
    perform revoke(array_agg(of_log), chosen.lapsed) from unnest(chosen.lapsed);

    with taken as (
        update segments set worker = lessee, claim_token = token, touched_at = now
        from unnest(chosen.first_ids, chosen.tokens) each (id, token) where first_id = id
        returning first_id, shard, claim_token, stored_at, largest_input, order_hashes, unstarted, tenants
    )
    select json_build_array(coalesce(json_agg(json_build_array(
        first_id, shard, claim_token, epoch(stored_at), largest_input, order_hashes, unstarted, tenants
    ) order by first_id), '[]'), array(
        select key from (select distinct unnest(order_hashes) as key from taken) each
        where exists (select from order_keys) and (select true from order_keys where order_hash = key)
    ), chosen.has_more, chosen.is_shared)
    into leased from taken;
end $$;

-- Locks the segments, and returns the claim tokens under which the changes cannot be made.
create or replace function lock_segments(changes log_changes, out lost bigint[]) language plpgsql as $$
begin
    select array_agg(token) into lost
    from (
        select unnest(changes.first_id), unnest(changes.claim_token), unnest(changes.succeeded),
            unnest(changes.starting)
    ) each (id, token, done, new)
    where (
        select (started & done) = done and (unstarted & new) = new from segments
        where first_id = id and claim_token = token for update
    ) is not true;
end $$;

-- Records successes and starts in locked segments, and returns what that adds to the counters.
create or replace function change_segments(
    changes log_changes, may_start boolean, now timestamptz, out counts job_count[]
) language plpgsql as $$
begin
    with finished as (
        insert into history (
            id, job_type, claim_token, run_at, finished_at, state, priority, attempt, started_at, binding, worker,
            member_ids, reports
        )
        select ids[cardinality(ids)], job_type, claim_token + 1, stored_at, now, 'succeeded', priority, 1,
            to_timestamp(started_at), binding, worker, ids, reports
        from (
            select unnest(changes.segment) as of_segment, unnest(changes.started_at) as started_at,
                unnest(changes.ids)::bigint[] as ids, unnest(changes.reports) as reports offset 0
        ) done cross join lateral (
            select job_type, claim_token, stored_at, priority, binding, worker from segments join logs using (log)
            where first_id = of_segment offset 0
        ) segment
        returning job_type, cardinality(member_ids) as jobs, date_part('epoch', started_at - run_at) as wait
    )
    select array(
        select (job_type, 'succeeded', '', sum(jobs), sum(jobs * greatest(wait, 0)))::job_count from finished
        group by job_type
    ) into counts;

    merge into segments using (
        select unnest(changes.first_id), unnest(changes.succeeded),
            unnest(changes.starting) & case when may_start then ~0::bit(128) else 0::bit(128) end
    ) each (id, done, new) on first_id = id
    when matched and started = done and bit_count(unstarted) = 0 then delete
    when matched then update set started = (started & (~done)) | new, unstarted = unstarted & (~new), touched_at = now,
        starts = case when started <> done then starts end || case when bit_count(new) > 0 then array[new] end,
        start_times = case when started <> done then start_times end
            || case when bit_count(new) > 0 then array[now] end;
end $$;
