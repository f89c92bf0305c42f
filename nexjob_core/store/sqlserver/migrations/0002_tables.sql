-- oldest: 2
-- Text is UTF-8 in varbinary, which compares exactly. An index's key holds 1,700 bytes, or 900 if it is clustered.
-- A tenant can have 1,020, which leaves 650 for the app, the queue and the job's name.
-- No index is filtered: a query that names such an index fails if the server turns its constants into parameters.

set quoted_identifier on;

create table nexjob_meta (version int not null, oldest int not null, store_id varchar(12) not null, primary key (store_id));
insert into nexjob_meta values (0, 0, lower(right(cast(newid() as varchar(36)), 12)));

create table nexjob_ids (id int not null primary key, last_id bigint not null);
insert into nexjob_ids values (1, 0);

create table nexjob_wakeups (app varbinary(140) not null primary key, times bigint not null);

-- Inputs and shared values are also written without the write lock, by triggers and by callers that stage a call.
-- So no lock on these two tables may cover more than a row.
create table nexjob_inputs (
    id bigint not null, created_at float not null, segment bigint null, broker_ref bigint null, follows bigint null,
    key_hash bigint null, tags varbinary(max) null, has_tags as (case when tags is null then 0 else 1 end) persisted,
    dedupe_key varbinary(max) null, trimmed smallint null, message_key varbinary(max) null, envelope varbinary(max) null,
    body varbinary(max) null,
    primary key (id) with (allow_page_locks = off)
);
create index nexjob_inputs_by_broker_ref on nexjob_inputs (broker_ref, id) with (allow_page_locks = off);
create index nexjob_inputs_by_key on nexjob_inputs (key_hash, id) with (allow_page_locks = off);
create index nexjob_inputs_by_follows on nexjob_inputs (follows, id) with (allow_page_locks = off);
create index nexjob_inputs_tagged on nexjob_inputs (has_tags, id) with (allow_page_locks = off);
alter table nexjob_inputs set (lock_escalation = disable);

-- A name can be too long for a clustered key.
create table nexjob_shared_values (
    position bigint identity not null, name varbinary(1690) not null, value varbinary(max) not null,
    version bigint not null, written_at float not null,
    primary key (position) with (allow_page_locks = off)
);
create unique index nexjob_shared_values_by_name on nexjob_shared_values (name) with (allow_page_locks = off);
alter table nexjob_shared_values set (lock_escalation = disable);

-- It orders staged calls. All its numbers have 19 digits, so they sort as text.
create sequence nexjob_staged as bigint start with 1000000000000000000;

create table nexjob_live (
    id bigint not null primary key, app varbinary(140) not null, queue varbinary(255) not null,
    name varbinary(255) not null, binding varbinary(1020) null, state varbinary(10) not null, priority smallint not null,
    place bigint not null, order_hash bigint null, parked smallint not null, run_at float not null,
    attempt int not null default 0, claim_token bigint not null default 0, worker varbinary(1020) null,
    started_at float null, expires_at float null, awaits int null, has_dependencies smallint null,
    cause varbinary(200) null, tenant varbinary(1020) null, progress varbinary(max) null
);
create index nexjob_live_ready on nexjob_live (app, state, queue, name, tenant, priority desc, place) include (order_hash);
create index nexjob_live_due on nexjob_live (app, state, run_at);
create index nexjob_live_keys on nexjob_live (parked, order_hash, place);
create index nexjob_live_expiring on nexjob_live (app, expires_at);
create index nexjob_live_by_cause on nexjob_live (app, cause);
create index nexjob_live_by_tenant on nexjob_live (app, tenant, id);

create table nexjob_history (
    id bigint not null primary key, app varbinary(140) not null, queue varbinary(255) not null,
    name varbinary(255) not null, binding varbinary(1020) null, state varbinary(10) not null, priority smallint not null,
    order_hash bigint null, run_at float not null, attempt int not null, claim_token bigint not null,
    worker varbinary(1020) null, started_at float null, finished_at float not null, holds_key smallint not null,
    cause varbinary(200) null, tenant varbinary(1020) null, progress varbinary(max) null
);
create index nexjob_history_by_kind on nexjob_history (app, queue, name, state, id);
create index nexjob_history_by_cause on nexjob_history (cause, app, queue, name, state, id);
create index nexjob_history_by_tenant on nexjob_history (tenant, app, queue, name, state, id);
create index nexjob_history_holding on nexjob_history (holds_key, id);

create table nexjob_attempts (
    position bigint identity not null primary key, job_id bigint not null, claim_token bigint not null,
    number int not null, worker varbinary(1020) null, started_at float null, finished_at float not null,
    report varbinary(max) not null
);
create index nexjob_attempts_by_job on nexjob_attempts (job_id);

create table nexjob_edges (
    child bigint not null, parent bigint not null, app varbinary(140) not null, outcome varbinary(10) null,
    noted smallint not null default 0,
    is_ended as (case when outcome is not null and noted = 0 then 1 else 0 end) persisted,
    constraint nexjob_edges_by_child primary key (child, parent)
);
create index nexjob_edges_open on nexjob_edges (parent, outcome);
create index nexjob_edges_ended on nexjob_edges (app, is_ended, child, parent);

create table nexjob_dedupe_keys (
    digest varbinary(16) not null primary key, scope varbinary(1670) not null, job_id bigint not null,
    created_at float null, app varbinary(140) null, lapses_at float null
);
create index nexjob_dedupe_keys_by_age on nexjob_dedupe_keys (scope, created_at);
create index nexjob_dedupe_keys_by_lapse on nexjob_dedupe_keys (app, lapses_at);

create table nexjob_totals (
    app varbinary(140) not null, queue varbinary(255) not null, name varbinary(255) not null,
    state varbinary(10) not null, cause varbinary(200) not null, jobs bigint not null,
    primary key (app, queue, name, state, cause)
);

create table nexjob_minutes (
    app varbinary(140) not null, start float not null, queue varbinary(255) not null, name varbinary(255) not null,
    state varbinary(10) not null, fingerprint varbinary(200) not null, jobs bigint not null, run_seconds float not null,
    wait_seconds float not null,
    primary key (app, start, queue, name, state, fingerprint)
);

create table nexjob_logs (
    log bigint not null primary key, app varbinary(140) not null, queue varbinary(255) not null,
    name varbinary(255) not null, binding varbinary(1020) null, priority smallint not null, streams varbinary(max) not null
);
create index nexjob_logs_by_app on nexjob_logs (app);

-- Sizes are bigint because a sum has the type of its column.
create table nexjob_segments (
    first_id bigint not null primary key, log bigint null, shard smallint null, stored_at float null,
    largest_input bigint null, size bigint not null, running smallint not null, worker varbinary(1020) null,
    claim_token bigint null, touched_at float null, entries varbinary(max) not null,
    order_hashes varbinary(max) null
);
create index nexjob_segments_by_log on nexjob_segments (log, first_id);
create index nexjob_segments_by_shard on nexjob_segments (log, shard, first_id);
create index nexjob_segments_leased on nexjob_segments (log, worker);

create table nexjob_successes (
    id bigint not null primary key, log bigint not null, segment bigint not null, size bigint not null,
    stored_at float not null, started_at float not null, finished_at float not null, worker varbinary(1020) null,
    claim_token bigint not null, entries varbinary(max) not null, reports varbinary(max) null
);
create index nexjob_successes_by_log on nexjob_successes (log, segment);
create index nexjob_successes_by_segment on nexjob_successes (segment);
create index nexjob_successes_by_age on nexjob_successes (log, finished_at, stored_at, size);
