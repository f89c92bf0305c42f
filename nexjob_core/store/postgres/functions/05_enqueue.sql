-- Takes each job's dedupe key, and returns the ids with a duplicate's replaced by minus its original's.
create or replace function take_dedupe_keys(
    ids bigint[], scopes text[], digests bytea[], policies jsonb[], now timestamptz
) returns bigint[] language plpgsql as $$
declare
    taken integer;
begin
    insert into dedupe_keys as known
    select distinct on (digest) id, case when policy is null then now end, digest, scope, policy ->> 'app',
        case when policy is not null then 'infinity'::timestamptz end
    from (select unnest(ids), unnest(scopes), unnest(digests), unnest(policies)) job (id, scope, digest, policy)
    where digest is not null and id is not null order by digest, id
    on conflict (digest) do update  -- locks even a key that has not lapsed, which keeps it from being pruned
    set (job_id, stored_at, digest, scope, app, lapses_at) = row(excluded.*) where known.lapses_at <= now;
    get diagnostics taken = row_count;
    return case when taken = cardinality(ids) then ids else array(
        select coalesce((select -job_id from dedupe_keys where digest = job.digest and job_id <> job.id), id)
        from (select unnest(ids), unnest(digests)) job (id, digest)
    ) end;
end $$;

-- The lock keeps the app's unused job types from being pruned while we begin to use one.
-- It has full names because `enqueue_one` calls it.
create or replace function use_job_type(its job_types) returns void language plpgsql as $$
begin
    perform pg_advisory_xact_lock_shared(nexjob_store.name_hash(its.app, ''));
    insert into nexjob_store.job_types values (its.*) on conflict do nothing;
end $$;

-- Stores new jobs, for which the caller has made way. It leaves out the follow-ups of `refused` transitions.
create or replace function add_jobs(
    jobs new_jobs, bodies bytea, opened bigint[], refused bigint[], now timestamptz, out stored bigint[]
) language plpgsql as $$
declare
    ids bigint[];
    parent_rows tid[];
    heads bigint[];
begin
    perform use_job_type(each) from jsonb_populate_recordset(null::job_types, jobs.job_types) each order by job_type;
    parent_rows := lock_jobs(jobs.parent);
    opened := opened || lock_keys(jobs.key_of_row);
    -- Ids are drawn under the locks of keys and names, so within a key they rise in the order of commit.
    ids := array(
        select case when follows = any (refused) then null else nextval('ids') end
        from (select unnest(jobs.job_type), unnest(jobs.follows) as follows) job
    );
    stored := case when jobs.digest is null then ids
        else take_dedupe_keys(ids, jobs.scope, jobs.digest, jobs.dedupe_policy::jsonb[], now) end;
    heads := heads(stored, jobs.key_of_row, opened);

    insert into inputs (
        id, job_type, created_at, order_hash, broker_ref, follows, key_hash, tags, key, envelope, body, dedupe_policy,
        tenant
    )
    select * from (
        select unnest(stored) as id, unnest(jobs.job_type), now, unnest(jobs.order_hash), unnest(jobs.broker_ref),
            unnest(jobs.follows), unnest(jobs.key_hash), unnest(jobs.tags)::jsonb, unnest(jobs.key),
            unnest(jobs.envelope), substr(bodies, unnest(jobs.body_start) + 1, unnest(jobs.body_size)),
            unnest(jobs.dedupe_policy)::jsonb, unnest(jobs.tenant)
    ) job where id > 0;
    if jobs.segment is not null then
        perform append(jobs, ids, stored, now);
        if array_position(jobs.segment, null) is null then
            return;
        end if;
    end if;

    insert into live (
        id, job_type, place, claim_order, run_at, state, priority, parked, order_hash, binding, expires_at,
        has_dependencies, tenant
    )
    select id, job_type, id, claim_order(priority, id), run_at, unclaimed_state(parked, run_at, now), priority, parked,
        key, binding, run_at + lifetime * interval '1 second', nullif(policy is not null, false), tenant
    from (
        select id, job_type, key, binding, coalesce(priority, 0) as priority, lifetime, policy, tenant,
            coalesce(to_timestamp(run_at), now + delay * interval '1 second', now) as run_at,
            key is not null and id not in (select unnest(heads)) as parked
        from (
            select unnest(stored), unnest(jobs.job_type), unnest(jobs.key_of_row), unnest(jobs.binding),
                unnest(jobs.priority), unnest(jobs.delay), unnest(jobs.run_at), unnest(jobs.expires_after),
                unnest(jobs.dedupe_policy), unnest(jobs.segment), unnest(jobs.tenant)
        ) job (id, job_type, key, binding, priority, delay, run_at, lifetime, policy, segment, tenant)
        where id > 0 and segment is null offset 0
    ) job;
    perform await_parents(jobs, stored, parent_rows);
end $$;

-- Returns the ids, or else the key of a stale put.
create or replace function enqueue(jobs new_jobs, bodies bytea, puts jsonb, skew float8, out stale text, out ids text)
language plpgsql as $$
begin
    stale := put(puts, skew);
    if stale is null then
        perform commit_durably();
        perform make_way(jobs.names, jobs.order_hash);
        ids := to_json(add_jobs(jobs, bodies, null, null, clock(skew)));
    end if;
end $$;

-- The same with less work, for what most direct enqueues are: one job that has only its arguments, and is due now.
-- It reads no table and so needs none of 13_settings.sql, which would slow it. Hence the full names.
create or replace function enqueue_one(its job_types, priority integer, envelope bytea, body bytea, skew float8)
returns bigint language plpgsql as $$
declare
    now timestamptz := nexjob_store.clock(skew);
    id bigint := nextval('nexjob_store.ids');
begin
    perform nexjob_store.commit_durably();
    perform nexjob_store.use_job_type(its);
    insert into nexjob_store.inputs (id, job_type, created_at, envelope, body)
    values (id, its.job_type, now, envelope, body);
    insert into nexjob_store.live (id, job_type, place, claim_order, run_at, state, priority, parked)
    values (id, its.job_type, id, nexjob_store.claim_order(priority, id), now, 'enqueued', priority, false);
    return id;
end $$;
