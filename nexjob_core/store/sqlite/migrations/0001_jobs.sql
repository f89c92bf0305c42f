-- oldest: 1

create table nexjob_meta (
    version integer not null,
    oldest integer not null,
    store_id text not null
);
insert into nexjob_meta values (0, 0, lower(hex(randomblob(6))));

-- Gives out ids and places. A rowid would come round again once the newest job was deleted.
create table nexjob_sequence (last integer not null);
insert into nexjob_sequence values (0);

-- Written once. The body is last, so that reading another column never walks through it.
create table nexjob_inputs (
    id integer primary key,
    created_at real not null,
    locator integer,
    follows integer,
    key_hash integer, -- because a key may be long
    tags text,
    token text, -- only one that has a lifetime
    trimmed integer,
    key blob,
    envelope blob,
    body blob
);
create index nexjob_inputs_by_locator on nexjob_inputs (locator) where locator is not null;
create index nexjob_inputs_by_key on nexjob_inputs (key_hash) where key_hash is not null;
create index nexjob_inputs_by_follows on nexjob_inputs (follows) where follows is not null;
create index nexjob_inputs_tagged on nexjob_inputs (id, tags) where tags is not null;

-- Jobs that join a lane together form a chain: each names the `next`, which is `linked` until its turn. That keeps
-- them out of the lanes' index, of which each job would otherwise rewrite a page.
-- A failed job that holds its lane leaves a row here, in state 'failed', which the lane cannot get past.
create table nexjob_live (
    id integer primary key,
    app text not null,
    queue text not null,
    name text not null,
    binding text,
    state text not null,
    priority integer not null,
    place integer not null, -- the order within a lane and a queue
    lane integer,
    parked integer not null, -- behind its lane's head: waiting, or processing as part of a run
    linked integer not null,
    next integer,
    run_at real not null,
    attempt integer not null default 0,
    fence integer not null default 0,
    worker text,
    started_at real,
    expires_at real, -- zero once a parent has stranded it
    awaits integer, -- how many parents, or null
    tied integer, -- its leaving may concern a token or an edge
    cause text,
    progress blob
);
create index nexjob_live_ready on nexjob_live (app, queue, name, priority desc, place)
where state = 'enqueued';
create index nexjob_live_due on nexjob_live (app, run_at) where state = 'scheduled';
create index nexjob_live_held on nexjob_live (app, worker) where state = 'processing';
create index nexjob_live_lanes on nexjob_live (parked, lane, place) where lane is not null and not linked;
create index nexjob_live_expiring on nexjob_live (app, expires_at)
where expires_at is not null and state <> 'processing';
create index nexjob_live_by_cause on nexjob_live (app, queue, name, state, cause) where cause is not null;

create table nexjob_history (
    id integer primary key,
    app text not null,
    queue text not null,
    name text not null,
    binding text,
    state text not null,
    priority integer not null,
    lane integer,
    run_at real not null,
    attempt integer not null,
    fence integer not null,
    worker text,
    started_at real,
    finished_at real not null,
    holds_key integer not null,
    cause text,
    progress blob
);
create index nexjob_history_by_kind on nexjob_history (app, queue, name, state);
create index nexjob_history_by_cause on nexjob_history (app, queue, name, state, cause) where cause is not null;
create index nexjob_history_holding on nexjob_history (app, queue, name, state) where holds_key;

-- A live child and a parent that it waits for. The parent's leaving sets `outcome`, and then `promote` drops
-- the edge if that is success, and otherwise strands the child and sets `noted`.
create table nexjob_edges (
    child integer not null,
    parent integer not null,
    app text not null,
    outcome text,
    noted integer not null default 0
);
create index nexjob_edges_by_child on nexjob_edges (child, noted, parent);
create index nexjob_edges_open on nexjob_edges (parent) where outcome is null;
create index nexjob_edges_ended on nexjob_edges (app, child, parent) where outcome is not null and not noted;

create table nexjob_attempts (
    position integer primary key,
    job_id integer not null,
    fence integer not null,
    number integer not null,
    worker text,
    started_at real,
    finished_at real not null,
    report text not null
);
create index nexjob_attempts_by_job on nexjob_attempts (job_id);

-- One with a lifetime has the last two columns, and no `created_at` for `forget` to find it by.
create table nexjob_tokens (
    digest blob primary key,
    scope text not null,
    job_id integer not null,
    created_at real,
    app text,
    lapses_at real
) without rowid;
create index nexjob_tokens_by_age on nexjob_tokens (scope, created_at);
create index nexjob_tokens_by_lapse on nexjob_tokens (app, lapses_at) where lapses_at is not null;

create table nexjob_records (
    key text primary key,
    value blob not null,
    version integer not null,
    written_at real not null
) without rowid;

create table nexjob_totals (
    app text,
    queue text,
    name text,
    state text,
    cause text, -- empty for none
    count integer not null,
    primary key (app, queue, name, state, cause)
) without rowid;

create table nexjob_minutes (
    app text,
    start real,
    queue text,
    name text,
    state text,
    fingerprint text,
    count integer not null,
    run_seconds real not null,
    wait_seconds real not null,
    primary key (app, start, queue, name, state, fingerprint)
) without rowid;
