-- oldest: 1

-- Not `nexjob`: a role searches the schema of its own name first, so our tables would hide its own.
-- CREATE SCHEMA IF NOT EXISTS needs a right that a role with a ready-made schema may lack.
do $$ begin
    if not exists (select from pg_namespace where nspname = 'nexjob_store') then
        create schema nexjob_store;
    end if;
end $$;

create table nexjob_store.meta (
    version integer not null,
    oldest integer not null,
    store_id text not null
);
insert into nexjob_store.meta values (0, 0, left(gen_random_uuid()::text, 8));

create type nexjob_store.state as enum (
    'scheduled', 'waiting', 'enqueued', 'processing', 'succeeded', 'failed', 'expired', 'cancelled'
);

create sequence nexjob_store.ids;
create sequence nexjob_store.stagings;

-- A line is the jobs of one name in one queue. Other tables refer to it by a hash of these three names.
create table nexjob_store.lines (
    line bigint primary key,
    app text not null,
    queue text collate "C" not null,
    name text collate "C" not null
);
create index lines_by_app on nexjob_store.lines (app);

-- Apart from a job's state, so that a body is not copied as that changes.
-- Jobs that are packed together form a chain in each lane, in which each names the `next`. If the first has to wait,
-- its `lead` repeats its id: a look-up by `id` itself could be planned as a scan of the primary key.
-- `terms` are those of a token that has a lifetime: its app, digest, states and seconds.
create table nexjob_store.inputs (
    id bigint primary key,
    line bigint not null,
    created_at timestamptz not null,
    lane bigint,
    next bigint,
    locator bigint,
    follows bigint,
    key_hash bigint,  -- because a key may be too long for an index
    lead bigint,
    tags jsonb,
    key bytea,
    envelope bytea,
    body bytea,
    terms jsonb,
    trimmed boolean
);
-- The default method takes milliseconds over a large body.
do $$ begin
    alter table nexjob_store.inputs alter body set compression lz4;
exception when feature_not_supported then
end $$;
create index inputs_by_locator on nexjob_store.inputs (locator) where locator is not null;
create index inputs_by_key on nexjob_store.inputs (key_hash, id) with (deduplicate_items = off)
where key_hash is not null;
create index inputs_leading on nexjob_store.inputs (lane, lead) with (deduplicate_items = off)
where lead is not null;
create index inputs_by_follows on nexjob_store.inputs (follows) where follows is not null;
create index inputs_by_tag on nexjob_store.inputs using gin (tags) where tags is not null;

-- Unfinished jobs that are in no pack. `place` orders a lane, and `turn` a line; `parked` means behind the lane's head.
-- A job's place is its id, unless it has been revived.
-- A failed job that holds its lane leaves a row here, in state 'failed', which the lane cannot get past.
-- Pages are left half empty, so that a row's next version goes beside it.
create table nexjob_store.live (
    id bigint not null,
    line bigint not null,
    place bigint not null,
    turn bigint not null,
    fence bigint not null,
    run_at timestamptz not null,
    state nexjob_store.state not null,
    priority integer not null,
    attempt integer not null,
    parked boolean not null,
    lane bigint,
    next bigint,
    started_at timestamptz,
    binding text,
    worker text,
    -- The rest are null for a plain job.
    expires_at timestamptz,  -- minus infinity once a parent has stranded it
    awaits integer,  -- how many parents
    tied boolean,  -- its leaving may concern a token or an edge
    progress bytea,
    cause text collate "C"
) with (fillfactor = 50, autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_cost_delay = 0);

-- An index a state, so that whatever cannot run is out of a claim's way. The first two stand in for a primary
-- key, which would cost each claim one more index entry and a check of the row's dead versions.
create index live_held on nexjob_store.live (id) with (deduplicate_items = off) where state = 'processing';
-- Half empty, because each parked job gets a second entry, beside its first, when it becomes the head.
create index live_resting on nexjob_store.live (id) with (fillfactor = 45, deduplicate_items = off)
where state <> 'processing';
create index live_ready on nexjob_store.live (line, turn) with (deduplicate_items = off) where state = 'enqueued';
create index live_due on nexjob_store.live (line, run_at, place) where state = 'scheduled';
create index live_parked on nexjob_store.live (lane, place) with (deduplicate_items = off) where parked;
create index live_expiring on nexjob_store.live (line, expires_at)
where expires_at is not null and state < 'processing';
create index live_by_cause on nexjob_store.live (cause, id) where cause is not null;

-- A pack is one row for many jobs that were stored together, are alike and have yet to be tried. Its ids are
-- all of one block. Its `waiting` jobs are behind their lanes' heads, and its `ready` ones are enqueued.
create table nexjob_store.packs (
    block bigint not null,
    line bigint not null,
    turn bigint not null,  -- that of its first job
    run_at timestamptz not null,
    priority integer not null,
    has_lanes boolean not null,
    binding text,
    waiting int8multirange not null,
    ready int8multirange not null
) with (fillfactor = 50, autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_cost_delay = 0);
create index packs_by_block on nexjob_store.packs (block);
create index packs_ready on nexjob_store.packs (line, turn) where not isempty(ready);

-- The jobs that one claim took from one pack. If it took any run, `behind` has those that are not heads.
create table nexjob_store.held_packs (
    block bigint not null,
    line bigint not null,
    fence bigint not null,
    run_at timestamptz not null,
    started_at timestamptz not null,
    priority integer not null,
    has_lanes boolean not null,
    binding text,
    worker text not null,
    ids int8multirange not null,
    behind int8multirange
) with (autovacuum_vacuum_cost_delay = 0);
create index held_packs_by_block on nexjob_store.held_packs (block, fence);
create index held_packs_of_runs on nexjob_store.held_packs (fence) where behind is not null;

-- A block is 256 consecutive ids. It bounds the search for a job's pack, and the work of unpacking it.
create function nexjob_store.block(id bigint) returns bigint language sql immutable as $$ select id >> 8 $$;
create function nexjob_store.block_start(id bigint) returns bigint language sql immutable as $$ select id & ~255 $$;
create function nexjob_store.block_end(id bigint) returns bigint language sql immutable as $$ select id | 255 $$;

-- It is inlined where it is used.
create function nexjob_store.members(ids int8multirange) returns table (id bigint) language sql immutable as $$
    select generate_series(lower(span), upper(span) - 1) from (select unnest(ids) as span) spans
$$;

-- Without a key, updates would be refused in a database that publishes all its tables.
alter table nexjob_store.live replica identity full;
alter table nexjob_store.packs replica identity full;
alter table nexjob_store.held_packs replica identity full;
alter table nexjob_store.meta replica identity full;

-- A row for each lane that has a head. Whoever adds to a lane, or closes it, locks its row first.
create table nexjob_store.lanes (
    lane bigint primary key
) with (autovacuum_vacuum_cost_delay = 0);

-- A job is found here by its line, which its input tells, so that one index also serves listing and purging.
-- Jobs that succeeded in one pack and have consecutive ids share the row of the last, which counts the `earlier`.
create table nexjob_store.history (
    id bigint not null,
    line bigint not null,
    fence bigint not null,
    run_at timestamptz not null,
    finished_at timestamptz not null,
    state nexjob_store.state not null,
    priority integer not null,
    attempt integer not null,
    started_at timestamptz,
    binding text,
    worker text,
    holds_key boolean,
    progress bytea,
    cause text collate "C",
    earlier integer not null default 0,
    primary key (line, id)
);
create index history_unsuccessful on nexjob_store.history (line, state, id) where state <> 'succeeded';
create index history_by_cause on nexjob_store.history (line, cause, id) where cause is not null;
create index history_holding on nexjob_store.history (line, id) where holds_key;

-- A live child and a parent that it waits for. The parent's leaving sets `outcome`, and then `promote` drops
-- the edge if that is success, and otherwise strands the child and sets `noted`.
create table nexjob_store.edges (
    child bigint,
    parent bigint,
    outcome nexjob_store.state,
    noted boolean not null,
    app text not null,
    primary key (child, parent)
) with (autovacuum_vacuum_cost_delay = 0);
create index edges_open on nexjob_store.edges (parent) where outcome is null;
create index edges_ended on nexjob_store.edges (app, child, parent) where outcome is not null and not noted;
create index edges_noted on nexjob_store.edges (child, parent) where noted;

-- Only attempts that have an error or logs to keep.
create table nexjob_store.attempts (
    job_id bigint not null,
    fence bigint not null,
    finished_at timestamptz not null,
    started_at timestamptz,
    number integer not null,
    worker text,
    report jsonb not null,
    primary key (job_id, fence)
);

-- One with a lifetime has the last two columns, and no `stored_at` for `forget` to find it by.
create table nexjob_store.tokens (
    job_id bigint not null,
    stored_at timestamptz,
    digest bytea primary key,
    scope text collate "C",
    app text,
    lapses_at timestamptz
);
create index tokens_by_age on nexjob_store.tokens (scope, stored_at);
create index tokens_by_lapse on nexjob_store.tokens (app, lapses_at) where lapses_at is not null;

create table nexjob_store.records (
    key text collate "C" primary key,
    version bigint not null,
    written_at timestamptz not null,
    value bytea not null
) with (fillfactor = 50);

-- Counters are split into shards, so that finishers do not queue for one row.
create table nexjob_store.totals (
    line bigint,
    state nexjob_store.state,
    cause text collate "C",  -- empty for none
    shard integer,
    count bigint not null,
    primary key (line, state, cause, shard)
) with (fillfactor = 50);

create table nexjob_store.minutes (
    line bigint,
    start timestamptz,
    state nexjob_store.state,
    fingerprint text collate "C",
    shard integer,
    count bigint not null,
    run_seconds double precision not null,
    wait_seconds double precision not null,
    primary key (line, start, state, fingerprint, shard)
) with (fillfactor = 80);

create view nexjob_store.packed_sets as
select block, waiting as ids, line, binding, 'waiting'::nexjob_store.state as state, priority, 0 as attempt,
    0::bigint as fence, null as worker, run_at, null::timestamptz as started_at
from nexjob_store.packs
union all
select block, ready, line, binding, 'enqueued', priority, 0, 0, null, run_at, null from nexjob_store.packs
union all
select block, ids, line, binding, 'processing', priority, 1, fence, worker, run_at, started_at
from nexjob_store.held_packs;

create view nexjob_store.packed as
select block, id, line, binding, state, priority, attempt, fence, worker, run_at, started_at
from nexjob_store.packed_sets cross join lateral nexjob_store.members(ids);

-- A row for each unfinished job. To find one quickly, name its block as well as its id.
create view nexjob_store.unfinished as
select nexjob_store.block(id), id, line, binding, state, priority, attempt, fence, worker, run_at, started_at,
    null::timestamptz as finished_at, null::boolean as holds_key, progress, cause, parked
from nexjob_store.live where state = 'processing'
union all
select nexjob_store.block(id), id, line, binding, state, priority, attempt, fence, worker, run_at, started_at,
    null, null, progress, cause, parked
from nexjob_store.live where state <> 'processing' and state <> 'failed'
union all
select *, null, null, null, null, state = 'waiting' from nexjob_store.packed;

create view nexjob_store.jobs as
select job.*, finished_at is not null as finished, app, queue, name, created_at, tags, key, envelope, body, trimmed,
    lane, locator, follows
from (
    select id, line, binding, state, priority, attempt, fence, worker, run_at, started_at, finished_at, holds_key,
        progress, cause
    from nexjob_store.unfinished
    union all
    select generate_series(id - earlier, id), line, binding, state, priority, attempt, fence, worker, run_at,
        started_at, finished_at, holds_key, progress, cause
    from nexjob_store.history
) job
left join nexjob_store.lines on lines.line = job.line
left join nexjob_store.inputs on inputs.id = job.id;

-- The functions' batches: an array a column, which is null if all its items would be.
create type nexjob_store.new_jobs as (
    lines jsonb, line bigint[], lane bigint[], binding text[], priority integer[], delay double precision[],
    run_at double precision[], tags text[], scope text[], digest bytea[], key bytea[], envelope bytea[],
    body bytea[], rides_on bigint[], expires_after double precision[], terms text[],
    locator bigint[], key_hash bigint[],
    packable boolean, linked boolean[], next integer[],  -- `next` is a position; packable jobs share one `binding`
    child integer[], parent bigint[]  -- an item for each edge; `child` is a position too
);
-- A `plain` move is the success of a first attempt, with nothing to keep or to drop. If all are, the rest is null.
create type nexjob_store.moves as (
    id bigint[], fence bigint[], duration double precision[], plain boolean[], state nexjob_store.state[],
    attempt integer[], delay double precision[], report text[], progress bytea[], hold boolean[],
    to_trim bigint[], to_drop bigint[]  -- ids
);
create type nexjob_store.grant as (
    line bigint, queue integer, most integer, per_key integer, after bigint, most_packed integer
);
-- Jobs that were claimed together and are alike. `turn` is that of the last.
create type nexjob_store.claim as (
    line bigint, turn bigint, binding text, attempt integer, progress bytea, overdue boolean, waited double precision,
    ids bigint[], lanes bigint[], bodies bytea[], envelopes bytea[], keys bytea[]
);
create type nexjob_store.heir as (worker text, fence bigint, lines bigint[], guards jsonb);
-- Where in its lane a head stood, and where the next job does, if that is known.
create type nexjob_store.spot as (lane bigint, place bigint, next bigint);
-- Some of the jobs of a pack.
create type nexjob_store.cut as (tid tid, ids int8multirange);
-- The moves that were made, and what is left to do for them. `loose` has the `next` of each job that has left from
-- behind its lane's head.
create type nexjob_store.moved as (
    count bigint, ids int8multirange, first_turn bigint, vacant nexjob_store.spot[], loose bigint[], tied_ids bigint[],
    counted nexjob_store.minutes[]
);
