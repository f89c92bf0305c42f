-- The store's invariants. Each statement gives the rule that it checks, and what breaks it.

-- name: verify_places
select 'A stored job must be either live or in the history' as invariant, 'job' as kind, id
from (
    select id, 1 as inputs, 0 as places, case when segment is null then 1 else 0 end as needed from nexjob_inputs
    union all
    select id, 0, 1, 0 from nexjob_live where state <> 'failed'
    union all
    select id, 0, 1, 0 from nexjob_history
) jobs
group by id having sum(inputs) <> 1 or sum(places) > 1 or sum(places) < sum(needed)
order by id limit 5

-- name: verify_entries
select 'A job of a log that has no row must be an entry or a success' as invariant, 'the segment' as kind, segment
from (
    select segment, 1 as size from nexjob_inputs inputs
    where segment is not null and not exists (select 1 from nexjob_live job where job.id = inputs.id)
        and not exists (select 1 from nexjob_history job where job.id = inputs.id)
    union all
    select first_id, -size from nexjob_segments
    union all
    select segment, -size from nexjob_successes
) jobs
group by segment having sum(size) <> 0
order by segment limit 5

-- name: verify_heads
select 'A key''s first job alone must be its head' as invariant, 'order hash' as kind, order_hash
from nexjob_live where order_hash is not null
group by order_hash having sum(1 - parked) <> 1 or min(case when parked = 0 then place end) <> min(place)
order by order_hash limit 5

-- name: verify_holds
select 'A failed job that holds its key must have a row that keeps its place' as invariant, 'job' as kind, id
from (select id from nexjob_history where holds_key = 1 union all select id from nexjob_live where state = 'failed') jobs
group by id having count(*) <> 2
order by id limit 5

-- name: verify_tenants
select 'The row that keeps a failed job''s place must not count for a tenant' as invariant, 'job' as kind, id
from nexjob_live where state = 'failed' and tenant is not null
order by id limit 5

-- name: verify_followers
select 'A job that has a tenant must not be claimed as a follower' as invariant, 'job' as kind, id
from nexjob_live where state = 'processing' and parked = 1 and tenant is not null
order by id limit 5

-- name: verify_totals
select 'The totals must count the history' as invariant, state, name
from (
    select app, queue, name, state, cause, jobs from nexjob_totals
    union all
    select app, queue, name, state, coalesce(cause, :no_text), -1 from nexjob_history
    union all
    select app, queue, name, 'succeeded', :no_text, -size
    from nexjob_successes success cross join nexjob_logs logs not indexed on logs.log = success.log
) kinds
group by app, queue, name, state, cause having sum(jobs) <> 0
order by name limit 5
