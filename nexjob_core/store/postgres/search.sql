-- Each of these is planned for the values that it is given, so a condition whose value is null falls away.

-- name: row
id, claim_token, queue, name, state::text, attempt, priority, binding, key, tags, worker, epoch(created_at),
epoch(run_at), epoch(started_at), epoch(finished_at), holds_key is true, cause, order_hash, follows, tenant

-- name: of_kind
(%(states)s::state[] is null or state = any (%(states)s::state[])) and (%(cause)s::text is null or cause = %(cause)s)

-- name: of_origin
(%(binding)s::text is null or binding = %(binding)s)
and (%(due_before)s::float8 is null or run_at < to_timestamp(%(due_before)s))

-- name: of_state
{of_kind} and {of_origin} and (%(tenant)s::text is null or tenant = %(tenant)s)
and (%(attempted)s::boolean is null or (attempt > 0) = %(attempted)s)

-- name: of_ending
(%(holds_key)s::boolean is not true or holds_key) and (%(holds_key)s::boolean is not false or holds_key is null)
and (%(finished_since)s::float8 is null or finished_at >= to_timestamp(%(finished_since)s))

-- name: of_time
(%(since)s::float8 is null or created_at >= to_timestamp(%(since)s))
and (%(until)s::float8 is null or created_at < to_timestamp(%(until)s))

-- name: of_page
(%(above)s::bigint is null or id > %(above)s) and (%(below)s::bigint is null or id < %(below)s)

-- name: job_types
array(
    select job_type from job_types
    where app = %(app)s and (%(names)s::text[] is null or name = any (%(names)s::text[]))
        and (%(queues)s::text[] is null or queue = any (%(queues)s::text[]))
)

-- name: logs
array(select log from logs where job_type = any ({job_types}))

-- name: their_jobs
cross join lateral (
    select job.*, queue, name, created_at, tags, key, envelope, body, trimmed, order_hash, broker_ref, follows, tenant
    from (
        select id, binding, state, priority, attempt, claim_token, worker, run_at, started_at,
            null::timestamptz as finished_at, null::boolean as holds_key, progress, cause, parked, null::bigint as log,
            null::bigint[] as ids, null::text as reports
        from live where false = any (%(finished)s::boolean[]) and id = wanted and state <> 'failed'
        union all
        select wanted, binding, state, priority, attempt, job.claim_token, job.worker, job.run_at, job.started_at,
            null, null, null, null, true, log, null, null
        from entries_of(array[wanted]) entry, as_job(entry) job where false = any (%(finished)s::boolean[])
        union all
        select wanted, binding, state, priority, attempt, claim_token, worker, run_at, started_at,
            finished_at, holds_key, progress, cause, false, null, member_ids, reports
        from (select (job).* from history_of(its_type, wanted)) job where true = any (%(finished)s::boolean[])
        limit 1
    ) job
    cross join lateral (select * from inputs where id = wanted limit 1) input
    cross join lateral (select * from job_types where job_type = its_type limit 1) job_type
) job

-- name: matching_jobs
{their_jobs} where its_type = any ({job_types}) and {of_state} and {of_ending} and {of_time}

-- name: from_inputs
(
    select id as wanted, job_type as its_type from inputs
    where (%(ids)s::bigint[] is null or id = any (%(ids)s::bigint[]))
        and (%(key)s::bytea is null or (key_hash = %(key_hash)s and key = %(key)s))
        and (%(broker_ref)s::bigint is null or broker_ref = %(broker_ref)s)
        and (%(follows)s::bigint is null or follows = %(follows)s)
        and (%(tenant)s::text is null or tenant = %(tenant)s)
        and (%(tag)s::text is null or tags ? %(tag)s) and {of_page}
    order by id {direction}
) input {matching_jobs}

-- name: find_from_inputs
select {row} from {from_inputs} order by wanted {direction} limit %(limit)s

-- name: find_from_tag
-- The index of tags has no order, so all of a tag's jobs must be sorted. A common one fills a page sooner.
with nearby as (
    select {row} from (
        select id as wanted, job_type as its_type, tags as its_tags from inputs
        where {of_page} order by id {direction} limit 400 * least(%(limit)s::bigint, 100)
    ) input {matching_jobs} and its_tags ? %(tag)s
    order by wanted {direction} limit %(limit)s
)
select * from nearby where (select count(*) from nearby) = %(limit)s
union all
select * from ({find_from_inputs}) anywhere where (select count(*) from nearby) < %(limit)s
order by id {direction}

-- name: count_from_inputs
select count(*) from {from_inputs}

-- name: of_row
-- An input is looked up a job at a time. Given a join, the planner may read all of them.
{of_state} and (coalesce(%(since)s::float8, %(until)s) is null or (select {of_time} from inputs where id = job.id))

-- name: first_ids
{of_page} order by id {direction} limit %(limit)s

-- name: matching_segments
select first_id, job_type, started, unstarted
from segments join logs using (log), lateral (select stored_at as created_at, stored_at as run_at) times
where (%(started)s or %(enqueued)s or %(waiting)s) and job_type = any ({job_types}) and {of_origin} and {of_time}
    and (%(tenant)s::text is null or %(tenant)s = any (tenants))

-- name: free_heads
-- The entries that are first in their keys and have not started. Finding them reads the whole of these logs.
-- It is written without the view `entries`, which takes several times as long.
select log, id from (
    select log, order_hash, min(first_id + place) as id, max(get_bit(started, place)) as has_started
    from (
        select log, first_id, started, unstarted | started as unfinished, unnest(order_hashes) as order_hash,
            generate_series(0, cardinality(order_hashes) - 1) as place
        from (select * from segments where log = any ({logs}) offset 0) segment
    ) entry
    where order_hash is not null and get_bit(unfinished, place) = 1 group by log, order_hash
) head
where has_started = 0 and not exists (select from order_keys where order_hash = head.order_hash)

-- name: matching_entries
cross join lateral (
    select id, order_hash, is_started from entries
    where first_id = segment.first_id and (%(tenant)s::text is null or tenant = %(tenant)s)
) entry
where case
    when is_started then %(started)s
    when %(enqueued)s = %(waiting)s then %(enqueued)s
    else %(enqueued)s = (order_hash is null or id in (select id from ({free_heads}) head))
end

-- name: find_from_types
-- Each part has an index in order of id. The totals tell which parts of the history are worth a look.
with kinds as (
    select job_type as of_type, state as in_state from totals
    where true = any (%(finished)s::boolean[]) and job_type = any ({job_types}) and {of_kind}
    group by job_type, state having sum(count) > 0
), of_live as (
    select id, job_type from live job
    where false = any (%(finished)s::boolean[]) and %(holds_key)s::boolean is not true
        and job_type = any ({job_types}) and state <> 'failed' and {of_row} and {first_ids}
), of_logs as (
    select id, job_type from (
        {matching_segments} and (%(below)s::bigint is null or first_id < %(below)s)
            and (%(above)s::bigint is null or first_id > %(above)s - 128)
            and (%(above)s::bigint is null or first_id + cardinality(order_hashes) - 1 > %(above)s)
            and (%(started)s and bit_count(started) > 0 or (%(enqueued)s or %(waiting)s) and bit_count(unstarted) > 0)
        order by first_id {direction}
        -- Each but the first has a job for the page, unless only some of its entries are wanted.
        limit case when %(enqueued)s = %(waiting)s and %(tenant)s::text is null then %(limit)s::bigint + 1 end
    ) segment {matching_entries} and {first_ids}
), succeeded as (
    select job.* from kinds cross join lateral (
        -- The jobs of one row are less than 256 apart, so that many more rows have all that fall on the page.
        select id, job_type from (
            select coalesce(member_ids, array[id]) as members, job_type from history job
            where job_type = of_type and state = 'succeeded' and {of_ending} and {of_row}
                and (%(above)s::bigint is null or id > %(above)s)
                and (%(below)s::bigint is null or id < %(below)s::bigint + 256)
            order by id {direction} limit %(limit)s::bigint + 256
        ) job, unnest(members) id where {first_ids}
    ) job where in_state = 'succeeded'
), unsuccessful as (
    select job.* from kinds cross join lateral (
        select id, job_type from history job
        where job_type = of_type and state = in_state and state <> 'succeeded' and {of_ending} and {of_row}
            and {first_ids}
    ) job where in_state <> 'succeeded'
)
select {row} from (
    table of_live union all table of_logs union all table succeeded union all table unsuccessful
    order by id {direction} limit %(limit)s
) page (wanted, its_type) {their_jobs}
order by wanted {direction}

-- name: count_from_types
select (
    select coalesce(sum(jobs), 0) from (
        select id, job_type, binding, state, attempt, run_at, null as holds_key, cause, tenant, 1 as jobs,
            null::timestamptz as finished_at
        from live where false = any (%(finished)s::boolean[]) and state <> 'failed'
        union all
        select id, job_type, binding, state, attempt, run_at, holds_key, cause, tenant,
            coalesce(cardinality(member_ids), 1), finished_at
        from history where true = any (%(finished)s::boolean[])
    ) job
    left join (select id, created_at from inputs) inputs on inputs.id = job.id
    where job.job_type = any ({job_types}) and {of_state} and {of_ending} and {of_time}
) + case
    when %(enqueued)s = %(waiting)s and %(tenant)s::text is null then (
        select coalesce(sum(%(started)s::integer * bit_count(started) + %(waiting)s::integer * bit_count(unstarted)), 0)
        from ({matching_segments}) segment
    )
    else (select count(*) from ({matching_segments}) segment {matching_entries})
end

-- name: details
-- Heads have no index, so one scan serves all the jobs.
with found as (select job.* from {from_inputs}), behind as (
    select order_hash from found where parked and state = 'waiting'
), heads as materialized (
    select id, order_hash from live
    where not parked and exists (select from behind) and order_hash in (select order_hash from behind)
)
select {row}, body, envelope, (
    select coalesce(jsonb_agg(report || jsonb_build_object(
        'fence', claim_token, 'number', number, 'worker', worker,
        'started_at', epoch(started_at), 'finished_at', epoch(finished_at)
    ) order by finished_at), '[]')::text
    from (
        select report, claim_token, number, worker, started_at, finished_at from attempts where job_id = id
        union all
        select report::jsonb, claim_token - 1, attempt, worker, started_at, finished_at
        from (select reports::json -> (array_position(ids, id) - 1) as report) own where json_typeof(report) = 'object'
    ) attempt
), progress, trimmed is true, array(
    select parent from dependencies where child = id and outcome is distinct from 'succeeded' order by parent
), case when parked and state = 'waiting' then coalesce(
    (select id from heads where order_hash = job.order_hash limit 1), first_entry(log, order_hash)
) end, broker_ref
from found job order by id

-- name: in_flight
select {row} from in_flight(%(app)s, %(worker)s, %(skip_locked)s) wanted
cross join lateral (select job_type as its_type from inputs where id = wanted limit 1) input {their_jobs}
order by id

-- name: job_counts
with logged as (
    select log, sum(bit_count(started)) as started, sum(bit_count(unstarted)) as unstarted from segments
    where %(live)s and not %(by_cause)s and log = any ({logs}) group by log
), enqueued as (
    select log, count(*) from (
        select log from ({free_heads}) head
        union all
        select log from segments, unnest(array_positions(order_hashes, null)) number
        where log = any ({logs}) and get_bit(unstarted, number - 1) = 1
    ) entry
    where (%(enqueued)s or %(waiting)s) and not %(by_cause)s group by log
)
select queue, name, state::text, sum(count)::bigint, cause from (
    select job_type, state, case when %(by_cause)s then cause end as cause, count(*) from live
    where %(live)s and state <> 'failed' and (not %(by_cause)s or cause is not null)
        and state = any (%(states)s::state[])
    group by 1, 2, 3
    union all
    select job_type, state, null, jobs from logged join logs using (log) left join enqueued using (log)
    cross join lateral (values
        ('processing'::state, started), ('enqueued', count), ('waiting', unstarted - coalesce(count, 0))
    ) kind (state, jobs)
    where state = any (%(states)s::state[])
    union all
    select job_type, state, case when %(by_cause)s then cause end, sum(count)::bigint from totals
    where state = any (%(states)s::state[]) and (not %(by_cause)s or cause <> '')
    group by 1, 2, 3
) counted join job_types using (job_type)
where app = %(app)s and count > 0 group by queue, name, state, cause

-- name: blocked
with heads as (
    select id, order_hash from live
    where not parked and order_hash is not null and state in ('scheduled', 'waiting', 'failed')
        and job_type = any ({job_types})
)
select min(id) as head, count(*) - 1 as behind from (
    select id, order_hash from heads
    union all
    select null, order_hash from heads,
        lateral (select from live where parked and order_hash = heads.order_hash offset 0) job
    union all
    select null, order_hash from entries
    where log = any ({logs}) and shard = any (array(select distinct (order_hash & 31)::integer from heads))
        and (order_hash in (select order_hash from heads)) is true
) job
group by order_hash having count(*) > 1 order by behind desc, head limit %(limit)s

-- name: minutes
-- Counts are summed as floats, which are exact far beyond any of them and much quicker than numeric.
select epoch(start), queue, name, state::text, fingerprint, count, wait_seconds
from job_types cross join lateral (
    select start, state, fingerprint, sum(count::float8)::bigint as count, sum(wait_seconds) as wait_seconds
    from minutes
    where app = %s and minutes.job_type = job_types.job_type and start >= date_trunc('minute', to_timestamp(%s), 'UTC')
    group by start, state, fingerprint
) counted order by start
