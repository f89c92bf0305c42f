-- Repeats the finished jobs from id {first} to {last}, each copy {size} ids and {step} seconds after the last.
-- Their per-minute counts are repeated for each minute since.

-- name: postgres
set local work_mem = '256MB';
create temporary view copies as
select n * {size} as ids, make_interval(secs => n * {step}) as later from generate_series(1, {copies}) n;

insert into nexjob_store.inputs
select id + ids, job_type, created_at + later, null, broker_ref + ids, follows + ids, key_hash, tags, key, envelope, body
from copies cross join lateral (
    select * from nexjob_store.inputs where id between {first} and {last} order by id offset 0
) original;

insert into nexjob_store.history
select id + ids, job_type, claim_token, run_at + later, finished_at + later, state, priority, attempt,
    started_at + later, binding, worker, holds_key, progress, cause,
    (select array_agg(member + ids) from unnest(member_ids) member), reports
from copies cross join lateral (select * from nexjob_store.history where id >= {first} order by id offset 0) original;

insert into nexjob_store.attempts
select job_id + ids, claim_token, finished_at + later, started_at + later, number, worker, report
from copies, nexjob_store.attempts where job_id >= {first};

update nexjob_store.totals set count = count * (1 + {copies})
where job_type in (select job_type from nexjob_store.job_types where name not in ('rare', 'sync'));

insert into nexjob_store.minutes
select job_type, minute, state, fingerprint, 0, count, wait_seconds
from (select distinct on (job_type, state, fingerprint) * from nexjob_store.minutes) kind,
    generate_series(date_trunc('minute', now()) - interval '1 day', now(), '1 minute') minute;

select setval('nexjob_store.ids', {last} + ({copies} + 1) * {size});

-- name: relational
create temporary table copies as
with recursive numbers (n) as (select 1 union all select n + 1 from numbers where n < {copies})
select n * {size} as ids, n * {step} as later from numbers;

insert into nexjob_inputs (
    id, created_at, broker_ref, follows, key_hash, tags, dedupe_key, trimmed, message_key, envelope, body, segment
)
select id + ids, created_at + later, broker_ref + ids, follows + ids, key_hash, tags, dedupe_key, trimmed, message_key,
    envelope, body, segment + ids
from copies cross join nexjob_inputs where id between {first} and {last} order by 1;

insert into nexjob_history (
    id, app, queue, name, binding, state, priority, order_hash, run_at, attempt, claim_token, worker, started_at,
    finished_at, holds_key, cause, progress, tenant
)
select id + ids, app, queue, name, binding, state, priority, order_hash, run_at + later, attempt, claim_token, worker,
    started_at + later, finished_at + later, holds_key, cause, progress, tenant
from copies cross join nexjob_history where id between {first} and {last} order by 1;

insert into nexjob_attempts
select null, job_id + ids, claim_token, number, worker, started_at + later, finished_at + later, report
from copies cross join nexjob_attempts where job_id >= {first};

update nexjob_totals set jobs = jobs * (1 + {copies}) where name not in ('rare', 'sync');

replace into nexjob_minutes
with recursive ago (minutes) as (select 0 union all select minutes + 1 from ago where minutes < 1440)
select app, {minute} - minutes * 60, queue, name, state, fingerprint, jobs, run_seconds, wait_seconds
from ago cross join nexjob_minutes;

update nexjob_ids set last_id = last_id + ({copies} + 1) * {size};
commit

-- name: before_sqlite
pragma synchronous = off;
pragma cache_size = -500000;
begin;

-- name: before_mysql
set cte_max_recursion_depth = 2000, sql_log_bin = 0;
