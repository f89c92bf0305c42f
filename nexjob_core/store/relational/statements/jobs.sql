-- Storing, claiming and finishing the jobs that are rows.

-- name: schema_version
select version, oldest from nexjob_meta

-- name: store_id
select store_id from nexjob_meta

-- name: last_id
select last_id from nexjob_ids

-- name: set_last_id
update nexjob_ids set last_id = :last_id

-- name: dedupe_keys
select digest, job_id, lapses_at from nexjob_dedupe_keys not indexed where digest in :digests

-- name: keys_with_rows
select order_hash from nexjob_live indexed by nexjob_live_keys
where parked = 0 and order_hash is not null and order_hash in :order_hashes

-- name: all_keys_with_rows
select order_hash from nexjob_live indexed by nexjob_live_keys where parked = 0 and order_hash is not null
order by order_hash limit :limit

-- name: keys_with_parked
select order_hash from nexjob_live head not indexed
where id in :heads and exists (
    select 1 from nexjob_live job indexed by nexjob_live_keys where job.parked = 1 and job.order_hash = head.order_hash
)

-- name: first_parked
select (
    select job.id from nexjob_live job indexed by nexjob_live_keys
    where job.parked = 1 and job.order_hash = head.order_hash
    order by job.parked, job.order_hash, job.place limit 1
) as id
from nexjob_live head not indexed where id in :heads

-- name: unpark
update nexjob_live
set parked = 0,
    state = case
        when state <> 'waiting' or awaits is not null then state
        when run_at > :now then 'scheduled'
        else 'enqueued'
    end
where id in :ids

-- name: delete_live
delete from nexjob_live where id in :ids

-- name: claimable
select -priority as negated_priority, place, id, order_hash from nexjob_live indexed by nexjob_live_ready
where state = 'enqueued' and app = :app and queue = :queue and name = :name and tenant is null
order by tenant, priority desc, place limit :limit

-- name: claimable_of_tenant
select -priority as negated_priority, place, id, tenant from nexjob_live indexed by nexjob_live_ready
where state = 'enqueued' and app = :app and queue = :queue and name = :name and tenant = :tenant
order by priority desc, place limit :limit

-- name: tenants_from
select tenant, count(*) as jobs from (
    select tenant from nexjob_live indexed by nexjob_live_ready
    where state = 'enqueued' and app = :app and queue = :queue and name = :name and tenant >= :first
    order by tenant limit :reach
) stretch
group by tenant

-- name: next_ready
-- The first enqueued job from this job type on. It has no tenant, unless all of its type have one.
select * from (
    select queue, name, tenant, priority, place from nexjob_live indexed by nexjob_live_ready
    where state = 'enqueued' and app = :app and queue = :queue and name >= :name
    order by name, tenant, priority desc, place limit 1
) in_this_queue
union all
select * from (
    select queue, name, tenant, priority, place from nexjob_live indexed by nexjob_live_ready
    where state = 'enqueued' and app = :app and queue > :queue
    order by queue, name, tenant, priority desc, place limit 1
) in_the_next_queue
union all
select * from (
    select queue, name, tenant, priority, place from nexjob_live indexed by nexjob_live_ready
    where state = 'enqueued' and app = :app and queue = :queue and name = :found and tenant >= :no_text
    order by tenant limit 1
) of_a_tenant

-- name: followers
select id, case
    when state = 'waiting' and awaits is null and run_at <= :now and tenant is null
        and app = :app and queue = :queue and name = :name
    then 1 else 0
end as may_follow
from nexjob_live indexed by nexjob_live_keys where parked = 1 and order_hash = :order_hash
order by place limit :limit

-- name: body_sizes
select id, coalesce(length(body), 0) as size from nexjob_inputs not indexed where id in :ids

-- name: claim
update nexjob_live
set state = 'processing', attempt = attempt + 1, claim_token = :claim_token, worker = :worker, started_at = :now,
    expires_at = case when expires_at <= :now then expires_at end
where id in :ids

-- name: claims
select job.id, claim_token, queue, name, attempt, order_hash, binding, body, envelope, message_key, progress,
    expires_at, run_at, tenant
from nexjob_live job not indexed cross join nexjob_inputs inputs not indexed on inputs.id = job.id
where job.id in :ids

-- name: live_jobs
select id, claim_token, app, queue, name, state, order_hash, parked, run_at, attempt, worker, started_at, awaits,
    has_dependencies
from nexjob_live not indexed where id in :ids and state <> 'failed'

-- name: insert_history
insert into nexjob_history (
    id, app, queue, name, binding, state, priority, order_hash, run_at, attempt, claim_token, worker, started_at,
    finished_at, holds_key, cause, progress, tenant
)
select
    id, app, queue, name, binding, :state, priority, order_hash, run_at, :attempt, claim_token + 1, worker, started_at,
    :now, 0, :cause, progress, tenant
from nexjob_live not indexed where id in :ids

-- name: hold_keys
-- A failed job that holds its key leaves this row, which the key's other jobs cannot get past.
update nexjob_live set state = 'failed', expires_at = null, awaits = null, progress = null, tenant = null
where id in :ids

-- name: set_holds_key
update nexjob_history set holds_key = :holds_key where id in :ids

-- name: failed_jobs
select job.id, job.app, job.queue, job.name, job.binding, job.priority, job.order_hash, job.claim_token, job.worker,
    job.started_at, job.progress, job.tenant, dedupe_key, hold.place, hold.parked
from nexjob_history job not indexed
cross join nexjob_inputs inputs not indexed on inputs.id = job.id
left join nexjob_live hold not indexed on hold.id = job.id
where job.id in :ids and job.app = :app and job.state = 'failed'
order by job.id

-- name: resting_jobs
select id, state, order_hash, parked from nexjob_live not indexed
where id in :ids and app = :app and state <> 'processing'

-- name: delete_history
delete from nexjob_history where id in :ids

-- name: first_due
select run_at from nexjob_live indexed by nexjob_live_due where state = 'scheduled' and app = :app
order by run_at limit 1

-- name: due
select id from nexjob_live indexed by nexjob_live_due where state = 'scheduled' and app = :app and run_at <= :now
order by run_at limit :limit

-- name: promote
update nexjob_live set state = 'enqueued' where id in :ids

-- name: busy_workers
select distinct worker from nexjob_live indexed by nexjob_live_in_flight where state = 'processing' and app = :app

-- name: shared_values
select name, value, version, written_at from nexjob_shared_values where name >= :first and name < :past
order by name limit :limit

-- name: sizes_of_shared_values
select name, length(value) as size from nexjob_shared_values where name >= :first and name < :past
order by name limit :limit

-- name: named_shared_values
select name, value, version, written_at from nexjob_shared_values not indexed where name in :names order by name

-- name: versions
select name, version from nexjob_shared_values not indexed where name in :names

-- name: delete_shared_values
delete from nexjob_shared_values where name in :names

-- name: wakeups
select times from nexjob_wakeups where app = :app
