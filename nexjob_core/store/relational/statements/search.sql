-- Reading jobs and their counts. `{conditions}` come from conditions.sql.

-- name: find
select job.id, claim_token, queue, name, state, attempt, priority, binding, message_key, tags, worker, created_at,
    run_at, started_at, {ending}, cause, order_hash, follows, tenant
from {tables} where {conditions} order by {order} limit :limit

-- name: count
select count(*) as jobs from {tables} where {conditions}

-- name: finished_kinds
select distinct queue, name, state from nexjob_totals where {conditions} and jobs > 0

-- name: inputs
select inputs.id, body, envelope, coalesce(finished.progress, job.progress) as progress, trimmed, (
    select head.id from nexjob_live head indexed by nexjob_live_keys
    where job.parked = 1 and job.state = 'waiting' and head.parked = 0 and head.order_hash = job.order_hash
) as head, broker_ref
from nexjob_inputs inputs not indexed
left join nexjob_history finished not indexed on finished.id = inputs.id
left join nexjob_live job not indexed on job.id = inputs.id
where inputs.id in :ids order by inputs.id

-- name: attempts
select job_id, report, claim_token, number, worker, started_at, finished_at
from nexjob_attempts indexed by nexjob_attempts_by_job where job_id in :ids
order by position

-- name: live_counts
select queue, name, state, count(*) as jobs from nexjob_live where app = :app and state in :states
group by state, queue, name

-- name: live_counts_by_cause
select queue, name, state, count(*) as jobs, cause from nexjob_live indexed by nexjob_live_by_cause
where app = :app and cause is not null and state <> 'failed'
group by queue, name, state, cause

-- name: totals
select queue, name, state, jobs, cause from nexjob_totals where app = :app and state in :states and jobs > 0

-- name: tenant_counts
select tenant, count(*) as jobs from nexjob_live indexed by nexjob_live_by_tenant
where app = :app and tenant is not null
group by tenant order by jobs desc, tenant limit :limit

-- name: blocked
select * from (
    select id, order_hash, (
        select count(*) from nexjob_live job indexed by nexjob_live_keys
        where job.parked = 1 and job.order_hash = head.order_hash
    ) as behind
    from nexjob_live head indexed by nexjob_live_keys
    where parked = 0 and order_hash is not null and state in ('scheduled', 'waiting', 'failed') and app = :app {among}
) heads
order by behind desc, id limit :limit

-- name: minutes
select start, queue, name, state, fingerprint, jobs, wait_seconds from nexjob_minutes
where app = :app and start >= :start
order by start
