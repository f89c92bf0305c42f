-- Takes each job's token, and returns the ids with a duplicate's replaced by minus its original's.
create or replace function nexjob_store.take_tokens(
    ids bigint[], scopes text[], digests bytea[], all_terms text[], now timestamptz
) returns bigint[] language plpgsql as $$
declare
    taken integer;
begin
    insert into nexjob_store.tokens as token
    select distinct on (digest) id, case when terms is null then now end, digest, scope,
        terms::jsonb ->> 'app', case when terms is not null then 'infinity'::timestamptz end
    from (
        select unnest(ids) as id, unnest(scopes) as scope, unnest(digests) as digest,
            unnest(all_terms) as terms
    ) job
    where digest is not null and id is not null
    order by digest, id
    on conflict (digest) do update  -- locks even a token that has not lapsed, which keeps `forget` away
    set (job_id, stored_at, scope, app, lapses_at)
        = (excluded.job_id, excluded.stored_at, excluded.scope, excluded.app, excluded.lapses_at)
    where token.lapses_at <= now;
    get diagnostics taken = row_count;
    if taken = cardinality(ids) then
        return ids;
    end if;
    return array(
        select coalesce(
            (select -job_id from nexjob_store.tokens where digest = job.digest and job_id <> job.id), id
        )
        from (select unnest(ids) as id, unnest(digests) as digest) job
    );
end $$;

-- Stores new jobs. It leaves out those that ride on a `refused` move.
create or replace function nexjob_store.add_jobs(
    jobs nexjob_store.new_jobs, opened bigint[], refused bigint[], now timestamptz
) returns bigint[] language plpgsql as $$
declare
    ids bigint[];
    stored bigint[];
    parent_rows tid[];
    heads bigint[];
begin
    insert into nexjob_store.lines
    select * from jsonb_populate_recordset(null::nexjob_store.lines, jobs.lines) order by line
    on conflict do nothing;

    if jobs.parent is not null then
        parent_rows := nexjob_store.lock_jobs(jobs.parent);  -- jobs before lanes
    end if;
    if jobs.lane is not null then
        opened := opened || nexjob_store.lock_lanes(jobs.lane);
    end if;

    -- Ids are drawn under the lanes' locks, so within a lane they rise in the order of commit.
    ids := array(
        select case when rides_on = any (refused) then null else nextval('nexjob_store.ids') end
        from (select unnest(jobs.line), unnest(jobs.rides_on) as rides_on) job
    );
    stored := ids;
    if jobs.digest is not null then
        stored := nexjob_store.take_tokens(ids, jobs.scope, jobs.digest, jobs.terms, now);
    end if;
    if jobs.next is not null and (0 < all (stored)) is not true then  -- a job that is left out would break its chain
        jobs.next := null;
        jobs.linked := null;
    end if;
    if opened <> '{}' then
        heads := nexjob_store.heads(stored, jobs.lane, opened);
    end if;

    insert into nexjob_store.inputs
    select id, line, now, lane, ids[next], locator, follows, key_hash,
        case
            when jobs.packable and lane is not null and linked is not true and id not in (select unnest(heads)) then id
        end,
        tags::jsonb, key, envelope, body, terms::jsonb
    from (
        select unnest(stored) as id, unnest(jobs.line) as line, unnest(jobs.lane) as lane, unnest(jobs.next) as next,
            unnest(jobs.locator) as locator, unnest(jobs.rides_on) as follows, unnest(jobs.key_hash) as key_hash,
            unnest(jobs.linked) as linked, unnest(jobs.tags) as tags, unnest(jobs.key) as key,
            unnest(jobs.envelope) as envelope, unnest(jobs.body) as body, unnest(jobs.terms) as terms
    ) job
    where id > 0;

    if jobs.packable then
        insert into nexjob_store.packs
        select nexjob_store.block(id), line, nexjob_store.turn(coalesce(priority, 0), min(id)), now,
            coalesce(priority, 0), jobs.lane is not null, jobs.binding[1],
            coalesce(range_agg(nexjob_store.just(id)) filter (where parked), '{}'),
            coalesce(range_agg(nexjob_store.just(id)) filter (where not parked), '{}')
        from (
            select id, line, priority, lane is not null and id not in (select unnest(heads)) as parked
            from (
                select unnest(stored) as id, unnest(jobs.line) as line, unnest(jobs.lane) as lane,
                    unnest(jobs.priority) as priority
            ) job
            where id > 0 offset 0
        ) job
        group by 1, line, priority;
        return stored;
    end if;

    insert into nexjob_store.live (
        id, line, place, turn, fence, run_at, state, priority, attempt, parked, lane, binding
    )
    select id, line, id, nexjob_store.turn(priority, id), 0, run_at, nexjob_store.resting(parked, run_at, now),
        priority, 0, parked, lane, binding
    from (
        select id, line, lane, binding, coalesce(priority, 0) as priority,
            coalesce(to_timestamp(run_at), now + delay * interval '1 second', now) as run_at,
            lane is not null and id not in (select unnest(heads)) as parked
        from (
            select unnest(stored) as id, unnest(jobs.line) as line, unnest(jobs.lane) as lane,
                unnest(jobs.binding) as binding, unnest(jobs.priority) as priority,
                unnest(jobs.delay) as delay, unnest(jobs.run_at) as run_at
        ) job
        where id > 0 offset 0
    ) job;

    if jobs.expires_after is not null or jobs.terms is not null then
        perform nexjob_store.set_terms(stored, jobs.expires_after, jobs.terms);
    end if;
    if jobs.parent is not null then
        perform nexjob_store.await_parents(stored, jobs.line, jobs.child, jobs.parent, parent_rows);
    end if;
    return stored;
end $$;

-- Returns the ids, or else the key of a stale put.
create or replace function nexjob_store.enqueue(jobs nexjob_store.new_jobs, puts jsonb, skew double precision)
returns json language plpgsql as $$
declare
    stale text;
begin
    if puts is null then
        perform nexjob_store.commit_durably();
    else
        stale := nexjob_store.put(puts, skew);
        if stale is not null then
            return to_json(stale);
        end if;
    end if;
    return to_json(nexjob_store.add_jobs(jobs, '{}', '{}', nexjob_store.now(skew)));
end $$;

-- The same with less work, for what most direct enqueues are: one job that has only its arguments, and is due now.
create or replace function nexjob_store.enqueue_one(
    its_line bigint, app text, queue text, name text, priority integer, envelope bytea, body bytea,
    skew double precision
) returns bigint language plpgsql as $$
declare
    now timestamptz := nexjob_store.now(skew);
    id bigint := nextval('nexjob_store.ids');
begin
    perform nexjob_store.commit_durably();
    insert into nexjob_store.lines values (its_line, app, queue, name) on conflict do nothing;
    insert into nexjob_store.inputs (id, line, created_at, envelope, body) values (id, its_line, now, envelope, body);
    insert into nexjob_store.live (id, line, place, turn, fence, run_at, state, priority, attempt, parked)
    values (id, its_line, id, nexjob_store.turn(priority, id), 0, now, 'enqueued', priority, 0, false);
    return id;
end $$;
