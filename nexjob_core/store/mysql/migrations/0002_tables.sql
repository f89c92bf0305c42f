-- oldest: 2
-- MySQL cannot roll these statements back, so each can be run again. The version is set last.
-- Text is varbinary, which compares exactly. An index holds 3,072 bytes, which sets the longest names.

create table if not exists nexjob_ids (id tinyint primary key, last_id bigint not null) engine InnoDB;
create table if not exists nexjob_lock (id tinyint primary key) engine InnoDB;
create table if not exists nexjob_wakeups (app varbinary(400) primary key, times bigint not null) engine InnoDB;

create table if not exists nexjob_inputs (
    id bigint primary key, created_at double not null, segment bigint, broker_ref bigint, follows bigint,
    key_hash int unsigned, tags longblob, has_tags tinyint as (tags is not null) stored,
    tags_start varbinary(250) as (left(tags, 250)) stored, dedupe_key blob,
    trimmed tinyint, message_key longblob, envelope longblob, body longblob,
    index nexjob_inputs_by_origin (broker_ref, follows), index nexjob_inputs_by_key (key_hash),
    index nexjob_inputs_tagged (has_tags, id, tags_start)
) engine InnoDB row_format dynamic;

create table if not exists nexjob_live (
    id bigint primary key, app varbinary(400) not null, queue varbinary(800) not null, name varbinary(800) not null,
    binding varbinary(1020), state varbinary(10) not null, priority smallint not null, place bigint not null,
    order_hash bigint, parked tinyint not null, run_at double not null, attempt int not null default 0,
    claim_token bigint not null default 0, worker varbinary(1020), started_at double, expires_at double, awaits int,
    has_dependencies tinyint, cause varbinary(400), tenant varbinary(1020), progress longblob,
    index nexjob_live_ready (app, state, queue, name, tenant, priority desc, place),
    index nexjob_live_due (app, state, run_at), index nexjob_live_keys (parked, order_hash, place),
    index nexjob_live_expiring (app, expires_at), index nexjob_live_by_cause (app, cause),
    index nexjob_live_by_tenant (app, tenant)
) engine InnoDB row_format dynamic;

create table if not exists nexjob_history (
    id bigint primary key, app varbinary(400) not null, queue varbinary(800) not null, name varbinary(800) not null,
    binding varbinary(1020), state varbinary(10) not null, priority smallint not null, order_hash bigint,
    run_at double not null, attempt int not null, claim_token bigint not null, worker varbinary(1020),
    started_at double, finished_at double not null, holds_key tinyint not null, cause varbinary(400),
    tenant varbinary(1020), progress longblob,
    index nexjob_history_by_kind (app, queue, name, state), index nexjob_history_by_cause (cause, app, queue, name, state),
    index nexjob_history_by_tenant (tenant, app, queue, name, state), index nexjob_history_holding (holds_key)
) engine InnoDB row_format dynamic;

create table if not exists nexjob_attempts (
    position bigint auto_increment primary key, job_id bigint not null, claim_token bigint not null, number int not null,
    worker varbinary(1020), started_at double, finished_at double not null, report longblob not null,
    index nexjob_attempts_by_job (job_id)
) engine InnoDB row_format dynamic;

create table if not exists nexjob_edges (
    child bigint, parent bigint, app varbinary(400) not null, outcome varbinary(10), noted tinyint not null default 0,
    is_ended tinyint as (outcome is not null and noted = 0) stored, primary key (child, parent),
    index nexjob_edges_open (parent, outcome), index nexjob_edges_ended (app, is_ended, child, parent)
) engine InnoDB row_format dynamic;

create table if not exists nexjob_dedupe_keys (
    digest binary(16) primary key, scope varbinary(3000) not null, job_id bigint not null, created_at double,
    app varbinary(400), lapses_at double,
    index nexjob_dedupe_keys_by_age (scope, created_at), index nexjob_dedupe_keys_by_lapse (app, lapses_at)
) engine InnoDB row_format dynamic;

create table if not exists nexjob_shared_values (
    name varbinary(3072) primary key, value longblob not null, version bigint not null, written_at double not null
) engine InnoDB row_format dynamic;

create table if not exists nexjob_totals (
    app varbinary(400), queue varbinary(800), name varbinary(800), state varbinary(10), cause varbinary(400),
    jobs bigint not null, primary key (app, queue, name, state, cause)
) engine InnoDB row_format dynamic;

create table if not exists nexjob_minutes (
    app varbinary(400), start double, queue varbinary(800), name varbinary(800), state varbinary(10),
    fingerprint varbinary(400), jobs bigint not null, run_seconds double not null, wait_seconds double not null,
    primary key (app, start, queue, name, state, fingerprint)
) engine InnoDB row_format dynamic;

create table if not exists nexjob_logs (
    log bigint primary key, app varbinary(400) not null, queue varbinary(800) not null, name varbinary(800) not null,
    binding varbinary(1020), priority smallint not null, streams longblob not null, index (app)
) engine InnoDB row_format dynamic;

create table if not exists nexjob_segments (
    first_id bigint primary key, log bigint, shard tinyint, stored_at double,
    largest_input bigint, size smallint not null, running smallint not null, worker varbinary(1020),
    claim_token bigint, touched_at double, entries blob not null, order_hashes blob,
    index nexjob_segments_by_log (log), index nexjob_segments_by_shard (log, shard), index nexjob_segments_leased (log, worker)
) engine InnoDB row_format dynamic;

create table if not exists nexjob_successes (
    id bigint primary key, log bigint not null, segment bigint not null, size smallint not null, stored_at double not null,
    started_at double not null, finished_at double not null, worker varbinary(1020), claim_token bigint not null,
    entries blob not null, reports longblob,
    index nexjob_successes_by_log (log, segment), index nexjob_successes_by_segment (segment),
    index nexjob_successes_by_age (log, finished_at, stored_at, size)
) engine InnoDB row_format dynamic;

create table if not exists nexjob_meta (
    id tinyint primary key, version int not null, oldest int not null, store_id varbinary(12) not null
) engine InnoDB;

insert ignore into nexjob_ids values (1, 0);
insert ignore into nexjob_lock values (1);
insert ignore into nexjob_meta values (1, 0, 0, lower(hex(random_bytes(6))));
