-- oldest: 2

-- A process of format 1 could not record the job that it is running, which would then run twice.
-- The tables are locked together, and let go between tries, so that no other transaction deadlocks with this one.
do $$
declare
    running text;
    is_locked boolean := false;
begin
    loop
        select string_agg(split_part(key, '/', 3), ', ' order by key) into running from records
        where case when key ~ '^[^/]+/process/' then
            date_part('epoch', clock_timestamp() - written_at)
                < (convert_from(value, 'utf8')::json ->> 'timeout')::float8
        end;
        if running is not null then
            raise 'Processes of an earlier release are using this store: %. Stop them, and then migrate.',
                running using errcode = 'NJ002';
        end if;
        exit when is_locked;
        begin
            set local lock_timeout = '200ms';
            lock records, lines, inputs, live, lanes, packs, held_packs, history, edges,
                attempts, tokens, totals, minutes;
            is_locked := true;
        exception when lock_not_available then
            perform pg_sleep(0.5);
        end;
    end loop;
    set local lock_timeout to default;
end $$;

-- Each job of a pack becomes a row.
insert into live (
    id, line, place, turn, fence, run_at, state, priority, attempt, parked, lane, started_at, binding, worker
)
select id, job.line, id, id - (priority::bigint << 50), fence, run_at, state, priority, attempt,
    state = 'waiting' or exists (select from held_packs where block = job.block and behind @> id),
    lane, started_at, binding, worker
from packed job join inputs using (id);

drop view jobs, unfinished, packed, packed_sets;
do $$
declare
    routine regprocedure;
begin
    for routine in select oid from pg_proc where pronamespace = 'nexjob_store'::regnamespace loop
        execute format('drop function %s', routine);
    end loop;
end $$;
drop type new_jobs, moves, "grant", claim, heir, moved, spot, cut;
drop table packs, held_packs;

-- The tables take the words of the glossary.
alter table lines rename to job_types;
alter table lanes rename to order_keys;
alter table edges rename to dependencies;
alter table tokens rename to dedupe_keys;
alter table records rename to shared_values;
do $$
declare
    renamed record;
begin
    for renamed in
        select attrelid::regclass as table_name, old, new
        from pg_attribute join pg_class on oid = attrelid
        join (values
            ('line', 'job_type'), ('lane', 'order_hash'), ('fence', 'claim_token'), ('turn', 'claim_order'),
            ('locator', 'broker_ref'), ('terms', 'dedupe_policy'), ('tied', 'has_dependencies'), ('shard', 'stripe')
        ) words (old, new) on attname = old
        where relnamespace = 'nexjob_store'::regnamespace and relkind = 'r'
    loop
        execute format('alter table %s rename %I to %I', renamed.table_name, renamed.old, renamed.new);
    end loop;
    for renamed in
        select oid::regclass as index_name, replace(relname, old, new) as new
        from pg_class
        join (values
            ('lines', 'job_types'), ('lanes', 'order_keys'), ('edges', 'dependencies'), ('tokens', 'dedupe_keys'),
            ('records', 'shared_values'), ('locator', 'broker_ref')
        ) words (old, new) on strpos(relname, old) > 0
        where relnamespace = 'nexjob_store'::regnamespace and relkind = 'i'
    loop
        execute format('alter index %s rename to %I', renamed.index_name, renamed.new);
    end loop;
end $$;

alter table inputs drop next, drop lead, add tenant text collate "C";
create index inputs_by_tenant on inputs (tenant, id) with (deduplicate_items = off) where tenant is not null;
alter table minutes drop run_seconds;

drop index live_held, live_resting, live_ready;
alter table live
    drop next, add tenant text collate "C", alter claim_token set default 0, alter attempt set default 0,
    replica identity default, add primary key (id) with (fillfactor = 70, deduplicate_items = off),
    add constraint live_is_sound check (
        attempt >= 0 and case state
            when 'processing' then worker is not null
            when 'failed' then order_hash is not null
            when 'waiting' then true
            else state < 'processing' and not parked
        end
    );
create index live_processing on live (worker, tenant) where state = 'processing';
create index live_ready on live (job_type, claim_order) with (deduplicate_items = off)
where state = 'enqueued' and tenant is null;
create index live_ready_by_tenant on live (job_type, tenant, claim_order) with (deduplicate_items = off)
where state = 'enqueued' and tenant is not null;
-- Tenants' scheduled and waiting jobs, to count them. An index with so few keys is small, and quick to add to.
create index live_of_tenants on live (job_type) where state < 'enqueued' and tenant is not null;

-- Jobs that succeed in one write, and were started together from one segment, share the row of the last of them.
-- `member_ids` lists them in order, and they are less than 256 apart. `reports` is a JSON array of each one's report.
alter table history add member_ids bigint[], add reports text, add tenant text collate "C";
update history set member_ids = array(select generate_series(id - earlier, id)) where earlier > 0;
alter table history
    drop earlier,
    add constraint history_is_sound check (state = 'succeeded' or state > 'succeeded' and member_ids is null) not valid;
create index history_by_tenant on history (job_type, tenant, state, id)
where state <> 'succeeded' and tenant is not null;
do $$ begin
    alter table history alter reports set compression lz4;
    alter table shared_values alter value set compression lz4;
exception when feature_not_supported then
end $$;

-- A log has the unfinished jobs of one type, binding and priority that need no row in `live`. Those that have a
-- tenant are a log apart.
-- `name_hash` stands for the app and the job's name. Two logs can have jobs of one key only if they have that
-- in common, and one of their `streams` too.
create table logs (
    log bigint primary key,
    job_type bigint not null references job_types,
    name_hash bigint not null,
    priority integer not null,
    binding text,
    streams bigint[] not null
);
create index logs_by_job_type on logs (job_type);
create index logs_by_name on logs (name_hash);

-- Up to 128 jobs with consecutive ids, which are the segment's entries. All of a key's jobs go to one shard.
-- Each entry has an item of `order_hashes`, one of `tenants` unless that is null, and a bit of each mask. Its bits are
-- off once it has succeeded or has become a row, and the segment is deleted when all are. `starts` has the mask of each
-- write that started some, since there were last none started. The last three columns are the lease.
create table segments (
    first_id bigint primary key,
    log bigint not null,
    stored_at timestamptz not null,
    shard integer not null,
    largest_input integer not null,
    order_hashes bigint[] not null,
    tenants text[] collate "C",
    unstarted bit(128) not null,
    started bit(128) not null,
    starts bit(128)[],
    start_times timestamptz[],
    worker text,
    claim_token bigint,
    touched_at timestamptz,
    constraint segment_is_sound check (
        bit_count(started & unstarted) = 0 and (claim_token is not null or bit_count(started) = 0)
    )
) with (fillfactor = 50, autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_cost_delay = 0);
create index segments_in_order on segments (log, shard, first_id);
create index segments_leased on segments (worker) where worker is not null;

-- An entry has the claim token, worker and start that its row would have. These functions are inlined where they are
-- used. Their bodies are not strings, so the view `jobs` works under any search path.
create type log_entry as (
    id bigint, order_hash bigint, tenant text, first_id bigint, log bigint, shard integer, is_leased boolean,
    is_started boolean, run_at timestamptz, claim_token bigint, worker text, started_at timestamptz
);

create function entry_at(its segments, place integer) returns setof log_entry stable begin atomic
    select its.first_id + place, its.order_hashes[place + 1], its.tenants[place + 1], its.first_id, its.log, its.shard,
        its.worker is not null, is_started, its.stored_at, case when is_started then its.claim_token else 0 end,
        case when is_started then its.worker end, case when is_started then (
            select at from unnest(its.starts, its.start_times) start (mask, at) where get_bit(mask, place) = 1
        ) end
    from (select get_bit(its.started, place) = 1 as is_started) entry
    where is_started or get_bit(its.unstarted, place) = 1;
end;

create function entries_in(its segments) returns setof log_entry stable begin atomic
    select entry.* from generate_series(0, cardinality(its.order_hashes) - 1) place, entry_at(its, place) entry;
end;

create view entries as select entry.* from segments, entries_in(segments) entry;

create function entries_of(ids bigint[]) returns setof log_entry stable begin atomic
    select entry.* from (select distinct unnest(ids) as id) wanted cross join lateral (
        select entry.* from segments its left join entry_at(its, (wanted.id - its.first_id)::integer) entry on true
        where its.first_id <= wanted.id and its.first_id > wanted.id - 128 order by its.first_id desc limit 1
    ) entry where entry.id is not null;
end;

-- A key's first entry. It must follow the index, so that it can stop at the first segment that has one.
create function first_entry(of_log bigint, key bigint) returns bigint stable set enable_sort = off return (
    select first_id + number - 1 from (
        select * from segments where log = of_log and shard = (key & 31)::integer and key = any (order_hashes)
        order by first_id offset 0
    ) segment, unnest(array_positions(order_hashes, key)) number
    where get_bit(unstarted | started, number - 1) = 1 limit 1
);

-- An entry as the row that it would be.
create function as_job(entry log_entry) returns table (
    id bigint, job_type bigint, binding text, state state, priority integer, attempt integer, claim_token bigint,
    worker text, run_at timestamptz, started_at timestamptz
) stable begin atomic
    select entry.id, job_type, binding, case
        when entry.is_started then 'processing'::state
        when entry.order_hash is null then 'enqueued'
        when exists (select from order_keys where order_hash = entry.order_hash) then 'waiting'
        when entry.id = first_entry(entry.log, entry.order_hash) then 'enqueued'
        else 'waiting'
    end, priority, entry.is_started::integer, entry.claim_token, entry.worker, entry.run_at, entry.started_at
    from logs where log = entry.log;
end;

create view jobs as
select job.*, finished_at is not null as finished, app, queue, name, created_at, tags, key, envelope, body, trimmed,
    order_hash, broker_ref, follows, tenant
from (
    select id, job_type, binding, state, priority, attempt, claim_token, worker, run_at, started_at,
        null::timestamptz as finished_at, null::boolean as holds_key, progress, cause
    from live where state <> 'failed'
    union all
    select job.*, null, null, null, null from segments, entries_in(segments) entry, as_job(entry) job
    union all
    select unnest(coalesce(member_ids, array[id])), job_type, binding, state, priority, attempt, claim_token, worker,
        run_at, started_at, finished_at, holds_key, progress, cause
    from history
) job
left join job_types on job_types.job_type = job.job_type
left join inputs on inputs.id = job.id;

-- The functions' batches: an array a column, which is null if all its items would be.
-- `segment` numbers the segment that a job is to be an entry of, and so is an index into the three arrays after it.
-- `key_of_row` is the order hash of a job that has no segment.
-- The bodies come apart from this and end to end, since the server would copy an array of them several times.
-- `child` and `parent` have an item for each dependency, and `child` is the job's position in the batch.
create type new_jobs as (
    job_types jsonb, names jsonb, job_type bigint[], order_hash bigint[], key_of_row bigint[], binding text[],
    priority integer[], delay float8[], run_at float8[], tags text[], scope text[], digest bytea[], key bytea[],
    envelope bytea[], body_start integer[], body_size integer[], follows bigint[], expires_after float8[],
    dedupe_policy text[], broker_ref bigint[], key_hash bigint[], tenant text[], child integer[], parent bigint[],
    segment integer[], log bigint[], shard integer[], largest_input integer[]
);
-- An item of `names`. It has `streams` if all of the name's jobs have one, and the rest if they go to a log.
create type new_name as (
    app text, name text, streams bigint[], log bigint, job_type bigint, priority integer, binding text
);
-- `leaving` has the ids of those that end a job which was never claimed.
create type transitions as (
    id bigint[], claim_token bigint[], state state[], attempt integer[], delay float8[], report text[],
    progress bytea[], hold boolean[], leaving bigint[]
);
-- Jobs that succeed, and of which nothing, or nothing but a trimmed envelope, is to be kept.
create type discards as (to_drop bigint[], to_trim bigint[], envelope bytea[]);
-- What a worker does to its segments: four columns for each segment, the ids of the entries that start and of those
-- that become rows, and four columns for each row of history.
create type log_changes as (
    first_id bigint[], claim_token bigint[], succeeded bit(128)[], starting bit(128)[], to_start bigint[],
    to_spill bigint[], segment bigint[], started_at float8[], ids text[], reports text[]
);
-- `queue` and `source` are ranks among the grants, and `after` is the claim order at which to begin looking.
create type job_grant as (job_type bigint, queue integer, source integer, most integer, per_key integer, after bigint);
-- The same for the tenants of one job type, with an item for each.
create type tenant_grant as (job_type bigint, tenant text[], most integer[], after bigint[]);
-- A key whose head has left, and the place that the head had.
create type vacancy as (order_hash bigint, place bigint);
-- What to add to the counters. `wait` is the seconds that the jobs waited in all.
create type job_count as (job_type bigint, state state, cause text, jobs bigint, wait float8);
