-- The log. `{segment}` and `{success}` stand for all the columns of those tables.

-- name: logs_of_apps
select log, app, queue, name, binding, priority, streams from nexjob_logs where app in :apps

-- name: logs
select log, app, queue, name, binding, priority, streams from nexjob_logs not indexed where log in :logs

-- name: unused_logs
select log from nexjob_logs logs
where app = :app and not exists (select 1 from nexjob_segments indexed by nexjob_segments_by_shard where log = logs.log)
    and not exists (select 1 from nexjob_successes indexed by nexjob_successes_by_log where log = logs.log)

-- name: delete_logs
delete from nexjob_logs where log in :logs

-- name: supplies
select queue, name, log, binding, priority, (
    select first_id from nexjob_segments segment indexed by nexjob_segments_by_log where segment.log = logs.log
    order by segment.log, first_id limit 1
) as first_id
from nexjob_logs logs where app = :app

-- name: any_segment
select first_id from nexjob_segments indexed by nexjob_segments_by_shard where log = :log and shard in :shards
order by shard, first_id limit 1

-- name: segments_of_jobs
select distinct segment from nexjob_inputs not indexed where id in :ids and segment is not null

-- name: segments
select {segment} from nexjob_segments not indexed where first_id in :first_ids

-- name: segments_of_shard
select {segment} from nexjob_segments indexed by nexjob_segments_by_shard
where log = :log and shard = :shard and first_id > :after and first_id <= :last
order by first_id limit :limit

-- name: segments_after
select {segment} from nexjob_segments indexed by nexjob_segments_by_log where log = :log and first_id > :after
order by first_id limit :limit

-- name: segments_between
select {segment} from nexjob_segments indexed by nexjob_segments_by_log
where log = :log and first_id > :above and first_id < :below and stored_at >= :since and stored_at < :until
order by first_id {direction} limit :limit

-- name: leased_segments
select {segment} from nexjob_segments indexed by nexjob_segments_leased
where log = :log and worker is not null and shard in :shards

-- name: busy_segments
select {segment} from nexjob_segments indexed by nexjob_segments_leased
where log in :logs and worker is not null and running > 0

-- name: count_entries
select sum(size) as jobs from nexjob_segments indexed by nexjob_segments_by_log
where log in :logs and stored_at >= :since and stored_at < :until

-- name: front_of_shard
select first_id, shard, size, claim_token, worker, touched_at, stored_at
from nexjob_segments indexed by nexjob_segments_by_shard
where log = :log and shard = :shard and first_id >= :first
order by first_id limit :limit

-- name: lease_up_to
select shard, claim_token from nexjob_segments indexed by nexjob_segments_by_shard
where log = :log and shard = :shard and first_id <= :last
order by first_id desc limit 1

-- name: changed_segments
select null as app, null as times from (
    select count(*) as segments, sum(size) as size, sum(running) as running from nexjob_segments not indexed
    where first_id in :first_ids and claim_token in :claim_tokens
) found
where segments <> :segments or size <> :size or running <> :running

-- name: changed_guards
select null as app, null as times from (
    select count(*) as present, count(case when version in :versions then 1 end) as unchanged
    from nexjob_shared_values not indexed where name in :names
) found
where present <> :present or unchanged <> :present

-- name: delete_segments
delete from nexjob_segments where first_id in :first_ids

-- name: entry_inputs
select body, envelope, message_key from nexjob_inputs not indexed where id in :ids order by id

-- name: heads_of_keys
select order_hash, id from nexjob_live indexed by nexjob_live_keys
where parked = 0 and order_hash is not null and order_hash in :order_hashes

-- name: entry_facts
select id, message_key, tags, follows from nexjob_inputs not indexed where id in :ids

-- name: find_entries
select inputs.id, segment from {tables} where {conditions} and segment is not null order by {order} limit :limit

-- name: successes
select {success} from nexjob_successes indexed by nexjob_successes_by_segment where segment in :first_ids

-- name: segments_with_successes
select distinct segment from nexjob_successes indexed by nexjob_successes_by_log
where log = :log and segment > :above and segment < :below
    and stored_at >= :since and stored_at < :until and finished_at >= :finished_since
order by segment {direction} limit :limit

-- name: count_successes
select sum(size) as jobs from nexjob_successes indexed by nexjob_successes_by_age
where log in :logs and stored_at >= :since and stored_at < :until and finished_at >= :finished_since

-- name: old_successes
select {success} from nexjob_successes indexed by nexjob_successes_by_age where log = :log and finished_at < :before
order by finished_at limit :limit

-- name: reports
select id, reports from nexjob_successes not indexed where id in :ids and reports is not null

-- name: delete_successes
delete from nexjob_successes where id in :ids
