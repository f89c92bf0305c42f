-- oldest: 2

-- Without this, each change would fail on a view or a collation of the user's own that this connection cannot resolve.
pragma writable_schema = on;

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

drop index nexjob_live_ready;
drop index nexjob_live_held;
drop index nexjob_live_lanes;
alter table nexjob_live drop linked;
alter table nexjob_live drop next;
alter table nexjob_live rename lane to order_hash;
alter table nexjob_live rename fence to claim_token;
alter table nexjob_live rename tied to has_dependencies;
alter table nexjob_live add tenant text;
create index nexjob_live_ready on nexjob_live (app, queue, name, tenant, priority desc, place) where state = 'enqueued';
create index nexjob_live_in_flight on nexjob_live (app, worker) where state = 'processing';
create index nexjob_live_keys on nexjob_live (parked, order_hash, place) where order_hash is not null;
create index nexjob_live_by_tenant on nexjob_live (app, tenant) where tenant is not null;

create table nexjob_logs (
    log integer primary key, app text not null, queue text not null, name text not null, binding text,
    priority integer not null, streams text not null
);

create table nexjob_segments (
    first_id integer primary key, log integer, shard integer, stored_at real,
    largest_input integer, size integer not null, running integer not null, worker text, claim_token integer,
    touched_at real, entries blob not null, order_hashes blob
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

pragma writable_schema = off;
