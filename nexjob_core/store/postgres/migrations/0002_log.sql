-- oldest: 2

-- A process of format 1 could not record the job that it is running, which would then run twice.
-- The tables are locked together, and let go between tries, so that no other transaction deadlocks with this one.
do $$
declare
    running text;
    is_locked boolean := false;
begin
    loop
        select string_agg(split_part(key, '/', 3), ', ' order by key) into running from nexjob_store.records
        where case when key ~ '^[^/]+/process/' then
            clock_timestamp() - written_at
                < (convert_from(value, 'utf8')::json ->> 'timeout')::double precision * interval '1 second'
        end;
        if running is not null then
            raise 'Processes of an earlier release are using this store: %. Stop them, and then migrate.',
                running using errcode = 'NJ002';
        end if;
        exit when is_locked;
        begin
            set local lock_timeout = '200ms';
            lock nexjob_store.records, nexjob_store.lines, nexjob_store.inputs, nexjob_store.live, nexjob_store.lanes,
                nexjob_store.packs, nexjob_store.held_packs, nexjob_store.history, nexjob_store.edges,
                nexjob_store.attempts, nexjob_store.tokens, nexjob_store.totals, nexjob_store.minutes;
            is_locked := true;
        exception when lock_not_available then
            perform pg_sleep(0.5);
        end;
    end loop;
    set local lock_timeout to default;
end $$;

-- Each job of a pack becomes a row.
insert into nexjob_store.live (
    id, line, place, turn, fence, run_at, state, priority, attempt, parked, lane, started_at, binding, worker
)
select id, job.line, id, id - (priority::bigint << 50), fence, run_at, state, priority, attempt,
    state = 'waiting' or exists (select from nexjob_store.held_packs where block = job.block and behind @> id),
    lane, started_at, binding, worker
from nexjob_store.packed job join nexjob_store.inputs using (id);

drop view nexjob_store.jobs, nexjob_store.unfinished, nexjob_store.packed, nexjob_store.packed_sets;
do $$
declare
    routine regprocedure;
begin
    for routine in select oid from pg_proc where pronamespace = 'nexjob_store'::regnamespace loop
        execute format('drop function %s', routine);
    end loop;
end $$;
drop type nexjob_store.new_jobs, nexjob_store.moves, nexjob_store.grant, nexjob_store.claim, nexjob_store.heir,
    nexjob_store.moved, nexjob_store.spot, nexjob_store.cut;
drop table nexjob_store.packs, nexjob_store.held_packs;

-- The tables take the words of the glossary.
alter table nexjob_store.lines rename to job_types;
alter table nexjob_store.lanes rename to order_keys;
alter table nexjob_store.edges rename to dependencies;
alter table nexjob_store.tokens rename to dedupe_keys;
alter table nexjob_store.records rename to shared_values;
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

alter table nexjob_store.inputs drop next, drop lead, add tenant text collate "C";
create index inputs_by_tenant on nexjob_store.inputs (tenant, id) with (deduplicate_items = off)
where tenant is not null;
alter table nexjob_store.minutes drop run_seconds;

drop index nexjob_store.live_held, nexjob_store.live_resting, nexjob_store.live_ready;
alter table nexjob_store.live
    drop next,
    add tenant text collate "C",
    replica identity default,
    add primary key (id) with (fillfactor = 70, deduplicate_items = off),
    add constraint live_is_sound check (
        attempt >= 0 and case state
            when 'processing' then worker is not null
            when 'failed' then order_hash is not null
            when 'waiting' then true
            else state < 'processing' and not parked
        end
    );
create index live_processing on nexjob_store.live (worker, tenant) where state = 'processing';
create index live_ready on nexjob_store.live (job_type, claim_order) with (deduplicate_items = off)
where state = 'enqueued' and tenant is null;
create index live_ready_by_tenant on nexjob_store.live (job_type, tenant, claim_order) with (deduplicate_items = off)
where state = 'enqueued' and tenant is not null;
-- Tenants' scheduled and waiting jobs, to count them. An index with so few keys is small, and quick to add to.
create index live_of_tenants on nexjob_store.live (job_type) where state < 'enqueued' and tenant is not null;

-- Jobs that succeed in one write, and were started together from one segment, share the row of the last of them.
-- `member_ids` lists them in order, and they are less than 256 apart. `reports` is a JSON array of each one's report.
alter table nexjob_store.history add member_ids bigint[], add reports text, add tenant text collate "C";
update nexjob_store.history set member_ids = array(select generate_series(id - earlier, id)) where earlier > 0;
alter table nexjob_store.history
    drop earlier,
    add constraint history_is_sound check (state = 'succeeded' or state > 'succeeded' and member_ids is null) not valid;
create index history_by_tenant on nexjob_store.history (job_type, tenant, state, id)
where state <> 'succeeded' and tenant is not null;
do $$ begin
    alter table nexjob_store.history alter reports set compression lz4;
    alter table nexjob_store.shared_values alter value set compression lz4;
exception when feature_not_supported then
end $$;

-- A log has the unfinished jobs of one type, binding and priority that need no row in `live`. Those that have a
-- tenant are a log apart.
-- `name_hash` stands for the app and the job's name. Two logs can have jobs of one key only if they have that
-- in common, and one of their `streams` too.
create table nexjob_store.logs (
    log bigint primary key,
    job_type bigint not null references nexjob_store.job_types,
    name_hash bigint not null,
    priority integer not null,
    binding text,
    streams bigint[] not null
);
create index logs_by_job_type on nexjob_store.logs (job_type);
create index logs_by_name on nexjob_store.logs (name_hash);

-- Up to 128 jobs with consecutive ids, which are the segment's entries. All of a key's jobs go to one shard.
-- Each entry has an item of `order_hashes`, one of `tenants` unless that is null, and a bit of each mask. Its bits are
-- off once it has succeeded or has become a row, and the segment is deleted when all are. `starts` has the mask of each
-- write that started some, since there were last none started. The last three columns are the lease.
create table nexjob_store.segments (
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
create index segments_in_order on nexjob_store.segments (log, shard, first_id);
create index segments_leased on nexjob_store.segments (worker) where worker is not null;

create function nexjob_store.start_time(starts bit(128)[], start_times timestamptz[], place integer)
returns timestamptz language sql immutable strict as $$
    select at from unnest(starts, start_times) start (mask, at) where get_bit(mask, place) = 1
$$;

create view nexjob_store.entries as
select first_id + number - 1 as id, order_hash, get_bit(started, number::integer - 1) = 1 as is_started,
    first_id, log, shard, stored_at, worker, claim_token,
    nexjob_store.start_time(starts, start_times, number::integer - 1) as started_at, tenants[number] as tenant
from nexjob_store.segments, unnest(order_hashes) with ordinality entry (order_hash, number)
where get_bit(unstarted, number::integer - 1) = 1 or get_bit(started, number::integer - 1) = 1;

-- The same for a few jobs. It is inlined where it is used.
create function nexjob_store.entries_of(ids bigint[]) returns setof nexjob_store.entries language sql stable as $$
    select id, order_hashes[place + 1], get_bit(started, place) = 1,
        first_id, log, shard, stored_at, worker, claim_token, nexjob_store.start_time(starts, start_times, place),
        tenants[place + 1]
    from (select distinct unnest(ids) as id) wanted
    cross join lateral (
        select *, (id - first_id)::integer as place from nexjob_store.segments
        where first_id <= id and first_id > id - 128
        order by first_id desc limit 1
    ) segment
    where get_bit(unstarted | started, place) = 1
$$;

-- A key's first entry. It must follow the index, so that it can stop at the first segment that has one.
create function nexjob_store.first_entry(of_log bigint, of_key bigint) returns bigint
language sql stable set enable_sort = off as $$
    select id
    from (
        select * from nexjob_store.segments
        where log = of_log and shard = (of_key & 31)::integer and of_key = any (order_hashes)
        order by first_id offset 0
    ) segment
    cross join lateral (
        select first_id + number - 1 as id from unnest(array_positions(order_hashes, of_key)) number
        where get_bit(unstarted | started, number - 1) = 1
    ) entry
    limit 1
$$;

-- An entry as the row that it would be. It is inlined where it is used.
create function nexjob_store.as_job(entry nexjob_store.entries) returns table (
    id bigint, job_type bigint, binding text, state nexjob_store.state, priority integer, attempt integer,
    claim_token bigint, worker text, run_at timestamptz, started_at timestamptz
) language sql stable as $$
    select entry.id, job_type, binding,
        case
            when entry.is_started then 'processing'::nexjob_store.state
            when entry.order_hash is null then 'enqueued'
            when exists (select from nexjob_store.order_keys where order_hash = entry.order_hash) then 'waiting'
            when entry.id = nexjob_store.first_entry(entry.log, entry.order_hash) then 'enqueued'
            else 'waiting'
        end,
        priority, entry.is_started::integer, case when entry.is_started then entry.claim_token else 0 end,
        case when entry.is_started then entry.worker end, entry.stored_at, entry.started_at
    from nexjob_store.logs where log = entry.log
$$;

create view nexjob_store.jobs as
select job.*, finished_at is not null as finished, app, queue, name, created_at, tags, key, envelope, body, trimmed,
    order_hash, broker_ref, follows, tenant
from (
    select id, job_type, binding, state, priority, attempt, claim_token, worker, run_at, started_at,
        null::timestamptz as finished_at, null::boolean as holds_key, progress, cause
    from nexjob_store.live where state <> 'failed'
    union all
    select job.*, null, null, null, null from nexjob_store.entries entry, nexjob_store.as_job(entry) job
    union all
    select unnest(coalesce(member_ids, array[id])), job_type, binding, state, priority, attempt, claim_token, worker,
        run_at, started_at, finished_at, holds_key, progress, cause
    from nexjob_store.history
) job
left join nexjob_store.job_types on job_types.job_type = job.job_type
left join nexjob_store.inputs on inputs.id = job.id;

-- The functions' batches: an array a column, which is null if all its items would be.
-- `segment` numbers the segment that a job is to be an entry of, and so is an index into the three arrays after it.
-- The bodies come apart from this and end to end, since the server would copy an array of them several times.
-- `child` and `parent` have an item for each dependency, and `child` is the job's position in the batch.
create type nexjob_store.new_jobs as (
    job_types jsonb, logs jsonb, job_type bigint[], order_hash bigint[], binding text[], priority integer[],
    delay double precision[], run_at double precision[], tags text[], scope text[], digest bytea[], key bytea[],
    envelope bytea[], body_start integer[], body_size integer[], follows bigint[], expires_after double precision[],
    dedupe_policy text[], broker_ref bigint[], key_hash bigint[], tenant text[], child integer[], parent bigint[],
    segment integer[], log bigint[], shard integer[], largest_input integer[]
);
create type nexjob_store.transitions as (
    id bigint[], claim_token bigint[], state nexjob_store.state[], attempt integer[], delay double precision[],
    report text[], progress bytea[], hold boolean[]
);
-- Jobs that succeed, and of which nothing, or nothing but a trimmed envelope, is to be kept.
create type nexjob_store.discards as (to_drop bigint[], to_trim bigint[], envelope bytea[]);
-- What a worker does to its segments: four columns for each segment, the ids of the entries that start and of those
-- that become rows, and four columns for each row of history.
create type nexjob_store.log_changes as (
    first_id bigint[], claim_token bigint[], succeeded bit(128)[], starting bit(128)[],
    to_start bigint[], to_spill bigint[],
    segment bigint[], started_at double precision[], ids text[], reports text[]
);
-- `queue` is the queue's rank among the grants, and `after` the claim order at which to begin looking.
create type nexjob_store.grant as (
    job_type bigint, queue integer, source text, most integer, per_key integer, after bigint
);
-- The same for the tenants of one job type, with an item for each.
create type nexjob_store.tenant_grant as (job_type bigint, tenant text[], most integer[], after bigint[]);
-- A key whose head has left, and the place that the head had.
create type nexjob_store.vacancy as (order_hash bigint, place bigint);
