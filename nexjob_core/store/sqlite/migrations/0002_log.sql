-- oldest: 2

alter table nexjob_sequence rename to nexjob_ids;
alter table nexjob_ids rename last to last_id;
alter table nexjob_records rename to nexjob_shared_values;
alter table nexjob_shared_values rename key to name;
alter table nexjob_totals rename count to jobs;
alter table nexjob_minutes rename count to jobs;
alter table nexjob_attempts rename fence to claim_token;

drop index nexjob_tokens_by_age;
drop index nexjob_tokens_by_lapse;
alter table nexjob_tokens rename to nexjob_dedupe_keys;
create index nexjob_dedupe_keys_by_age on nexjob_dedupe_keys (scope, created_at);
create index nexjob_dedupe_keys_by_lapse on nexjob_dedupe_keys (app, lapses_at) where lapses_at is not null;

drop index nexjob_inputs_by_locator;
alter table nexjob_inputs rename locator to broker_ref;
alter table nexjob_inputs rename token to dedupe_key;
alter table nexjob_inputs rename key to message_key;
alter table nexjob_inputs add segment integer;
create index nexjob_inputs_by_broker_ref on nexjob_inputs (broker_ref) where broker_ref is not null;

drop index nexjob_history_holding;
alter table nexjob_history rename lane to order_hash;
alter table nexjob_history rename fence to claim_token;
alter table nexjob_history add tenant text;
create index nexjob_history_holding on nexjob_history (app, queue, name, state) where holds_key = 1;
create index nexjob_history_by_tenant on nexjob_history (app, queue, name, state, tenant) where tenant is not null;

drop index nexjob_edges_ended;
create index nexjob_edges_ended on nexjob_edges (app, child, parent) where outcome is not null and noted = 0;

create table nexjob_new_live (
    id integer primary key,
    app text not null,
    queue text not null,
    name text not null,
    binding text,
    state text not null,
    priority integer not null,
    place integer not null,
    order_hash integer,
    parked integer not null,
    run_at real not null,
    attempt integer not null default 0,
    claim_token integer not null default 0,
    worker text,
    started_at real,
    expires_at real,
    awaits integer,
    has_dependencies integer,
    cause text,
    tenant text,
    progress blob
);
insert into nexjob_new_live
select id, app, queue, name, binding, state, priority, place, lane, parked, run_at, attempt, fence, worker, started_at,
    expires_at, awaits, tied, cause, null, progress
from nexjob_live;
drop table nexjob_live;
alter table nexjob_new_live rename to nexjob_live;
create index nexjob_live_ready on nexjob_live (app, queue, name, tenant, priority desc, place) where state = 'enqueued';
create index nexjob_live_due on nexjob_live (app, run_at) where state = 'scheduled';
create index nexjob_live_in_flight on nexjob_live (app, worker) where state = 'processing';
create index nexjob_live_keys on nexjob_live (parked, order_hash, place) where order_hash is not null;
create index nexjob_live_expiring on nexjob_live (app, expires_at) where expires_at is not null and state <> 'processing';
create index nexjob_live_by_cause on nexjob_live (app, queue, name, state, cause) where cause is not null;
create index nexjob_live_by_tenant on nexjob_live (app, tenant) where tenant is not null;

create table nexjob_logs (
    log integer primary key, app text not null, queue text not null, name text not null, binding text,
    priority integer not null, streams text not null
);

create table nexjob_segments (
    first_id integer primary key, log integer not null, shard integer not null, stored_at real not null,
    largest_input integer not null, size integer not null, running integer not null, worker text, claim_token integer,
    touched_at real, entries blob not null
);
create index nexjob_segments_by_log on nexjob_segments (log);
create index nexjob_segments_by_shard on nexjob_segments (log, shard);
create index nexjob_segments_leased on nexjob_segments (log, shard) where worker is not null;

create table nexjob_successes (
    id integer primary key, log integer not null, segment integer not null, size integer not null,
    stored_at real not null, started_at real not null, finished_at real not null, worker text,
    claim_token integer not null, entries blob not null, reports blob
);
create index nexjob_successes_by_log on nexjob_successes (log, segment);
create index nexjob_successes_by_segment on nexjob_successes (segment);
create index nexjob_successes_by_age on nexjob_successes (log, finished_at, stored_at, size);
