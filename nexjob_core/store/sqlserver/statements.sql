-- name: session
-- An index on a computed column needs most of these. They also undo what a handler may have set.
set ansi_nulls on; set ansi_padding on; set ansi_warnings on; set ansi_null_dflt_on on; set arithabort on;
set concat_null_yields_null on; set quoted_identifier on; set numeric_roundabort off;
set xact_abort on; set nocount on; set implicit_transactions off; set rowcount 0; set textsize 2147483647

-- name: begin_read
set transaction isolation level snapshot; begin transaction

-- name: begin_write
set transaction isolation level read committed; set lock_timeout :patience_ms; begin transaction

-- name: begin_for_job
-- A procedure's stray COMMIT ends only the inner transaction. After a ROLLBACK, no later statement commits by itself,
-- and the shared lock is gone.
set xact_abort off; set nocount off; begin transaction; begin transaction;
exec sp_getapplock 'nexjob_job', 'Shared', 'Transaction';
set implicit_transactions on

-- name: is_whole
if @@trancount = 2 and applock_mode('public', 'nexjob_job', 'Transaction') = 'Shared' select 1 else select 0

-- name: resume_for_store
set transaction isolation level read committed; set lock_timeout :patience_ms; commit transaction

-- name: commit
commit transaction; set context_info 0x00

-- name: rollback
if @@trancount > 0 rollback transaction; set context_info 0x00

-- name: take_lock
-- The mark tells others that this session has a lock, and for how long it may be silent.
-- On Babelfish, a lock's name holds across databases.
declare @result int, @mark varbinary(128) = :mark, @resource nvarchar(255) = concat(cast(:lock as varchar(99)), db_id());
exec @result = sp_getapplock @resource, 'Exclusive', 'Transaction', :patience_ms;
if @result < 0 throw 51222, 'another process has held the store''s lock for too long', 1;
set context_info @mark

-- name: now
select cast(datediff_big(microsecond, '19700101', sysutcdatetime()) as float) / 1000000

-- name: up_since
-- The server makes tempdb anew when it starts. Azure SQL Database does not list it.
select coalesce(max(datediff_big(second, '19700101', create_date)) - 60 * datepart(tzoffset, sysdatetimeoffset()), 0)
from sys.databases where name = 'tempdb'

-- name: settings
-- Babelfish has OPENJSON, whatever level it reports.
select delayed_durability_desc, is_read_committed_snapshot_on, snapshot_isolation_state,
    case when serverproperty('Babelfish') is null then compatibility_level else 130 end
from sys.databases where name = db_name()

-- name: may_end_sessions
select case
    when is_srvrolemember('sysadmin') = 1 then 1
    when cast(serverproperty('EngineEdition') as int) = 5
    then has_perms_by_name(quotename(db_name()), 'DATABASE', 'VIEW DATABASE STATE')
        * has_perms_by_name(quotename(db_name()), 'DATABASE', 'KILL DATABASE CONNECTION')
    else has_perms_by_name(null, null, 'VIEW SERVER STATE') * has_perms_by_name(null, null, 'ALTER ANY CONNECTION')
end

-- name: sessions
-- `value` keeps its bytes. The times are local, so one may seem to be in the future after the clocks have gone back.
select session_id, program_name, context_info as value, abs(datediff_big(second, last_request_start_time, getdate()))
from sys.dm_exec_sessions where program_name like 'nexjob %' and database_id = db_id() and session_id <> @@spid

-- name: requests
-- A session shows a new mark only once its batch has ended, and a process may freeze while it reads the results.
if serverproperty('Babelfish') is null select session_id, context_info as value from sys.dm_exec_requests

-- name: end_session
-- The number may have gone to another program's session since it was read.
if exists (select 1 from sys.dm_exec_sessions where session_id = :id and program_name like 'nexjob %') exec('kill :id')

-- name: has_schema
select case when object_id('nexjob_meta', 'U') is null then 0 else 1 end

-- name: stage
-- A cast between varbinary and varchar changes no byte. The caller checks the count of rows.
set nocount off;
insert into nexjob_shared_values (name, value, version, written_at)
select cast(cast(:prefix as varchar(1000)) + cast(next value for nexjob_staged as varchar(19)) as varbinary(1700)),
    :value, :version, datediff_big(second, '19700101', sysutcdatetime())
from nexjob_meta where store_id = :store

-- name: with_tag
has_tags = 1 and charindex(cast(:tag_line as varchar(8000)), cast(tags as varchar(max)) collate Latin1_General_BIN2) > 0

-- name: changed_guards
-- A list is a subquery here, which an aggregate cannot contain.
select null as app, null as times
where (select count(*) from nexjob_shared_values not indexed where name in :names) <> :present
    or (select count(*) from nexjob_shared_values not indexed where name in :names and version in :versions) <> :present
