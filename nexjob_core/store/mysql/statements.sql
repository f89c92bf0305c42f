-- name: session
-- The optimizer's limits would turn a long list of ids into a scan, which would wait for rows that others have locked.
-- Its ways with subqueries would read a whole index for an `exists`.
-- Our statements are ASCII but for their binary values, which the server parses faster as latin1 than as UTF-8.
set names utf8mb4, character_set_client = latin1,
    sql_mode = 'strict_all_tables,no_engine_substitution', autocommit = 0, sql_safe_updates = 0,
    sql_select_limit = 18446744073709551615, sql_big_selects = 1, timestamp = default,
    optimizer_switch = 'semijoin=off,materialization=off'
    /*!80000 , range_optimizer_max_mem_size = 0 */ /*M!100304 , in_predicate_conversion_threshold = 0 */

-- name: begin_read
-- With these timeouts, the server ends the session of a process that freezes inside a transaction.
set wait_timeout = :patience, net_write_timeout = :patience;
set transaction isolation level repeatable read;
start transaction with consistent snapshot, read only

-- name: begin_write
set wait_timeout = :patience, net_write_timeout = :patience, innodb_lock_wait_timeout = :patience + 2;
set transaction isolation level read committed;
start transaction

-- name: begin_for_job
-- The named lock tells `evict` whose session this is. The savepoint is gone if the transaction ends early.
set names utf8mb4, autocommit = 0;
do get_lock(:name, 0);
set session transaction isolation level read committed;
start transaction;
savepoint nexjob_job

-- name: resume_for_store
release savepoint nexjob_job;
set wait_timeout = :patience, net_write_timeout = :patience, innodb_lock_wait_timeout = :patience + 2

-- name: commit
commit and no chain no release;
set wait_timeout = 600

-- name: rollback
rollback and no chain no release;
set wait_timeout = 600

-- name: lock
-- The sum overflows if a setting has become unsafe. That stops the write, at no cost of a round trip.
select ~0 + (
    @@innodb_flush_log_at_trx_commit not in (1, 3) or (@@log_bin and @@sync_binlog <> 1)
    or concat(@@read_only) not in ('0', 'OFF')
) into @nexjob from nexjob_lock for update

-- name: lock_ids
select 1 into @nexjob from nexjob_ids for update

-- name: lock_schema
select get_lock(concat('nexjob ', crc32(database())), :seconds)

-- name: now
select timestampdiff(microsecond, '1970-01-01', utc_timestamp(6)) / 1e6

-- name: up_since
-- The middle bits of this number are the time at which the server started.
select uuid_short() >> 24 & 4294967295

-- name: identity
-- The second number tells this server from one that restarts or takes its place, and has the same session ids.
select connection_id(), uuid_short() >> 24

-- name: sessions
-- information_schema.processlist fails while any statement has bytes that are not text. This puts ? for those.
set character_set_results = ascii;
show processlist

-- name: settings
show variables where variable_name in (
    'version', 'max_allowed_packet', 'wsrep_on', 'group_replication_single_primary_mode', 'log_bin', 'binlog_format',
    'innodb_flush_log_at_trx_commit', 'innodb_flush_method', 'sync_binlog', 'read_only', 'innodb_read_only'
);
show global status like 'Innodb_redo_log_enabled'

-- name: has_schema
select count(*) from information_schema.tables where table_schema = database() and table_name = 'nexjob_meta'

-- name: stage
-- It reads no shared value, since at REPEATABLE READ that would lock them until the caller commits.
insert into nexjob_shared_values (name, value, version, written_at)
select concat(:prefix, timestampdiff(microsecond, '1970-01-01', utc_timestamp(6)), lpad(uuid_short(), 20, '0')),
    unhex(:value), :version, unix_timestamp()
from nexjob_meta where store_id = :store

-- name: with_broker_ref
-- MySQL indexes nulls too, so each index slows every enqueue. No job has both of these columns, and they share one.
broker_ref = :broker_ref and follows is null

-- name: with_follows
broker_ref is null and follows = :follows

-- name: with_tag
-- The index has `tags_start`, which spares reading nearly every job that lacks this tag.
has_tags = 1 and (instr(tags_start, :tag_as_json) or length(tags_start) = 250)
and json_contains(convert(tags using utf8mb4), convert(:tag_as_json using utf8mb4))

-- name: delete_inputs
-- Given a list, MySQL may scan a small table. It would then wait for the rows that a trigger has yet to commit, while
-- the trigger waits for our lock. A join can only look each row up.
delete inputs from json_table(json_array:ids, '$[*]' columns (id bigint path '$')) wanted
cross join nexjob_inputs inputs not indexed on inputs.id = wanted.id
