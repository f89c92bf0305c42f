-- What a worker does with the log: it leases shards, and records what starts and what succeeds.

-- Each shard's first segment, which says whose the shard is. It is inlined where it is used.
create or replace function nexjob_store.first_segment(of_log bigint, of_shard integer)
returns setof nexjob_store.segments language sql stable as $$
    select * from nexjob_store.segments where log = of_log and shard = of_shard order by first_id limit 1
$$;

-- The shards to revoke, to make `lessee` level with the worker that has the most shards with a backlog.
create or replace function nexjob_store.shards_to_level(of_log bigint, lessee text, now timestamptz)
returns integer[] language sql stable as $$
    select nullif(shards[:(lead / 2)::integer], '{}')
    from (
        select array_agg(shard order by shard) filter (where stored_at < now - interval '0.1 seconds') as shards,
            count(*) - coalesce(sum(count(*)) filter (where worker = lessee) over (), 0) as lead
        from generate_series(0, 31) number, nexjob_store.first_segment(of_log, number)
        where worker is not null
        group by worker order by count(*) desc limit 1
    ) busiest
$$;

-- Leases the oldest segments of these shards, up to the one that makes `most` entries. For a shard that the caller
-- has leased, `tokens` has its claim token and `afters` the last segment. Returns null if the log is locked.
create or replace function nexjob_store.lease(
    of_log bigint, lessee text, new_token bigint, shards integer[], tokens bigint[], afters bigint[], most integer,
    may_take_over boolean, lapse double precision, skew double precision
) returns text language plpgsql as $$
declare
    now timestamptz := nexjob_store.now(skew);
    reach integer := greatest(most / 128, 8);
    levelled integer[];
    lapsed integer[];
    first_ids bigint[];
    new_tokens bigint[];
    has_more boolean;
    is_shared boolean;
    leased json;
    order_hashes bigint[];
begin
    if not pg_try_advisory_xact_lock(of_log) then
        return null;
    end if;
    set local synchronous_commit = off;  -- a lease that is lost in a crash only fails the next write
    if may_take_over then
        levelled := nexjob_store.shards_to_level(of_log, lessee, now);
        perform nexjob_store.revoke(array_agg(of_log), array_agg(shard)) from unnest(levelled) shard;
    end if;

    with shard as materialized (
        select asked.shard, token, after,
            -- The last segment is looked at, since a crash may have undone the lease of that and not of the first.
            token is not null and (
                select claim_token = token from nexjob_store.segments
                where log = of_log and shard = asked.shard and first_id <= after
                order by first_id desc limit 1
            ) is true as is_ours,
            -- A second revoking would lock segments out of order, so after one, lapses wait for the next call.
            case when worker is not null then
                levelled is null and (worker = lessee or touched_at < now - lapse * interval '1 second')
            end as has_lapsed
        from (select unnest(shards) as shard, unnest(tokens) as token, unnest(afters) as after) asked,
            nexjob_store.first_segment(of_log, asked.shard)
    ), next as (
        select first_id, shard.shard, size, depth, has_lapsed and not is_ours as is_taken_over,
            case when is_ours then token else new_token + shard.shard end as token
        from shard cross join lateral (
            select first_id, bit_count(unstarted) as size, row_number() over (order by first_id) as depth
            from nexjob_store.segments
            where log = of_log and shard = shard.shard and first_id > case when is_ours then after else 0 end
            order by first_id limit reach
        ) segment
        where is_ours or has_lapsed is not false
    )
    select array_agg(first_id), array_agg(token), array_agg(distinct shard) filter (where is_taken_over),
        count(*) < (select count(*) from next) or (max(depth) = reach) is true,
        exists (select from shard where not is_ours and not has_lapsed)
    into first_ids, new_tokens, lapsed, has_more, is_shared
    from (select *, sum(size) over (order by first_id) - size as before from next) next
    where before < most;

    if lapsed is not null then
        perform nexjob_store.revoke(array_agg(of_log), array_agg(shard)) from unnest(lapsed) shard;
    end if;
    if first_ids is not null then
        with taken as (
            update nexjob_store.segments segment set worker = lessee, claim_token = token, touched_at = now
            from (select unnest(first_ids) as first_id, unnest(new_tokens) as token) chosen
            where segment.first_id = chosen.first_id
            returning segment.*
        )
        select json_agg(json_build_array(
                first_id, shard, claim_token, nexjob_store.epoch(stored_at), largest_input, taken.order_hashes,
                unstarted, tenants
            ) order by first_id),
            array(
                select order_hash from (select distinct unnest(taken.order_hashes) as order_hash from taken) wanted
                where exists (select from nexjob_store.order_keys) and (
                    select true from nexjob_store.order_keys where order_hash = wanted.order_hash
                )
            )
        into leased, order_hashes
        from taken;
    end if;
    return json_build_array(coalesce(leased, '[]'), coalesce(order_hashes, '{}'), has_more, is_shared);
end $$;

-- Locks the segments, and returns the claim tokens under which the changes cannot be made.
create or replace function nexjob_store.lock_segments(changes nexjob_store.log_changes)
returns bigint[] language plpgsql as $$
begin
    return (
        select array_agg(token)
        from (
            select unnest(changes.first_id) as id, unnest(changes.claim_token) as token,
                unnest(changes.succeeded) as succeeded, unnest(changes.starting) as starting
        ) change
        where (
            select (started & succeeded) = succeeded and (unstarted & starting) = starting
            from nexjob_store.segments where first_id = id and claim_token = token
            for update
        ) is not true
    );
end $$;

-- Records successes and starts in locked segments, and returns what that adds to the counters.
create or replace function nexjob_store.change_segments(
    changes nexjob_store.log_changes, may_start boolean, now timestamptz
) returns nexjob_store.minutes[] language plpgsql as $$
declare
    counted nexjob_store.minutes[];
    emptied bigint[];
begin
    with finished as (
        insert into nexjob_store.history (
            id, job_type, claim_token, run_at, finished_at, state, priority, attempt, started_at, binding, worker,
            member_ids, reports
        )
        select ids[cardinality(ids)], job_type, claim_token + 1, stored_at, now, 'succeeded', priority, 1,
            to_timestamp(started_at), binding, worker, ids, reports
        from (
            select unnest(changes.segment) as of_segment, unnest(changes.started_at) as started_at,
                unnest(changes.ids)::bigint[] as ids, unnest(changes.reports) as reports
            offset 0
        ) done
        cross join lateral (
            select job_type, claim_token, stored_at, priority, binding, worker
            from nexjob_store.segments join nexjob_store.logs using (log) where first_id = of_segment
            offset 0
        ) segment
        returning job_type, cardinality(member_ids) as jobs, date_part('epoch', started_at - run_at) as waited
    ), changed as (
        update nexjob_store.segments
        set started = (started & (~succeeded)) | starting, unstarted = unstarted & (~starting), touched_at = now,
            starts = case when started <> succeeded then starts end || case when is_starting then array[starting] end,
            start_times = case when started <> succeeded then start_times end
                || case when is_starting then array[now] end
        from (
            select *, bit_count(starting) > 0 as is_starting
            from (
                select unnest(changes.first_id) as id, unnest(changes.succeeded) as succeeded,
                    unnest(changes.starting) & case when may_start then ~0::bit(128) else 0::bit(128) end as starting
            ) change
        ) change
        where first_id = id
        returning first_id, bit_count(unstarted | started) = 0 as is_empty
    )
    select array_agg(kind), (select array_agg(first_id) from changed where is_empty) into counted, emptied
    from (
        select (
            job_type, date_trunc('minute', now, 'UTC'), 'succeeded', '', nexjob_store.stripe(),
            sum(jobs), sum(jobs * greatest(waited, 0))
        )::nexjob_store.minutes as kind
        from finished group by job_type
    ) kinds;
    if emptied is not null then
        delete from nexjob_store.segments where first_id = any (emptied);
    end if;
    return counted;
end $$;
