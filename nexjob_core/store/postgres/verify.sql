-- The store's invariants. Each statement gives the rule that it checks, and what breaks it.

-- name: places
select 'A stored job must be in exactly one of live, the log and the history', 'job ' || id
from (
    select id, 1 as inputs, 0 as places from inputs
    union all select id, 0, 1 from live where state <> 'failed'
    union all select id, 0, 1 from entries
    union all select unnest(coalesce(member_ids, array[id])), 0, 1 from history
) job
group by id having sum(inputs) <> 1 or sum(places) <> 1

-- name: job_types
select 'A job must have a known type', 'job ' || min(id) from inputs
group by job_type having job_type not in (select job_type from job_types)

-- name: tenants
select 'A job that has a tenant must have it in its row or entry', 'job ' || id
from (
    select id, tenant from live
    union all select id, tenant from entries
    union all select id, tenant from history where state <> 'succeeded'
) job
join inputs using (id)
where job.tenant is distinct from inputs.tenant

-- name: heads
select 'A key with rows must be open, and its first row alone must be its head', 'order hash ' || order_hash
from (
    select order_hash, count(*) filter (where not parked) = 1
        and min(place) filter (where not parked) = min(place) as ok
    from live where order_hash is not null group by order_hash
) rows
full join order_keys using (order_hash)
where ok is not true or order_keys.order_hash is null

-- name: entries
select 'A key''s rows must come before its entries, and only its first entries may have started',
    'order hash ' || order_hash
from (
    select order_hash, min(id) as first, count(distinct log) as logs, max(id) filter (where is_started) as last_started,
        min(id) filter (where not is_started) as first_unstarted
    from entries where order_hash is not null group by order_hash
) entries
left join (select order_hash, max(place) as last from live group by order_hash) rows using (order_hash)
where logs > 1 or last > first or last_started > first_unstarted or (last is not null and last_started is not null)

-- name: leases
select 'A shard must have one lease at most, which begins at its first segment', 'segment ' || min(first_id)
from segments group by log, shard
having count(distinct claim_token) > 1
    or max(first_id) filter (where worker is not null) > min(first_id) filter (where worker is null)

-- name: holds
select 'A failed job that holds its key must have a row that keeps its place', 'job ' || id
from (select id from history where holds_key) held
full join (select id from live where state = 'failed') rows using (id)
where held.id is null or rows.id is null

-- name: totals
select 'The totals must count the history', concat_ws(' ', state, name)
from (
    select job_type, state, cause, count from totals
    union all select job_type, state, coalesce(cause, ''), -coalesce(cardinality(member_ids), 1) from history
) counted
left join job_types using (job_type)
group by job_type, name, state, cause having sum(count) <> 0
