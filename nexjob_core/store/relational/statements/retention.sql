-- Dropping what is no longer to be kept.

-- name: drop_progress
update nexjob_history set progress = null where id in :ids and progress is not null

-- name: finished_jobs
select id from nexjob_history not indexed where id in :ids and app = :app

-- name: kinds_of_finished
select app, queue, name, state, cause, count(*) as jobs from nexjob_history not indexed where id in :ids
group by app, queue, name, state, cause

-- name: delete_inputs
delete from nexjob_inputs where id in :ids

-- name: delete_attempts
delete from nexjob_attempts indexed by nexjob_attempts_by_job where job_id in :ids

-- name: last_in_reach
select job.id, created_at
from (
    select id from nexjob_history indexed by nexjob_history_by_kind
    where app = :app and queue = :queue and name = :name and state = :state and id > :after
    order by id limit 1 offset :skipped
) job
cross join nexjob_inputs inputs not indexed on inputs.id = job.id

-- name: expired
select id from nexjob_history indexed by nexjob_history_by_kind
where app = :app and queue = :queue and name = :name and state = :state and id > :after and id <= :last
    and finished_at < :finished_before and holds_key = 0
    and case when binding is null then 0 else 1 end in :from_broker
order by id limit :limit

-- name: old_dedupe_keys
select digest from nexjob_dedupe_keys indexed by nexjob_dedupe_keys_by_age where scope = :scope and created_at < :before
order by created_at limit :limit

-- name: lapsed_dedupe_keys
select digest from nexjob_dedupe_keys indexed by nexjob_dedupe_keys_by_lapse
where app = :app and lapses_at is not null and lapses_at <= :now
order by lapses_at limit :limit

-- name: old_minutes
select start, queue, name, state, fingerprint from nexjob_minutes where app = :app and start < :before
order by start limit :limit

-- name: delete_minutes_before
delete from nexjob_minutes where app = :app and start < :start

-- name: delete_minute
delete from nexjob_minutes
where app = :app and start = :start and queue = :queue and name = :name and state = :state
    and fingerprint = :fingerprint
