-- Takes the jobs' rows out of `live`, and puts each where its transition says. Returns what is left to do for them.
create or replace function move_rows(
    given transitions, now timestamptz, out counts job_count[], out refused bigint[], out first_order bigint,
    out vacant vacancy[], out with_dependencies bigint[]
) language plpgsql as $$
declare
    rows tid[];
    moved_count bigint;
begin
    for look in 1..2 loop
        select array_agg(ctid), array_agg(id) filter (where ctid is null) into rows, refused
        from (select unnest(given.id), unnest(given.claim_token)) wanted (id, token) left join lateral (
            select ctid from live where id = wanted.id and claim_token = token and state <> 'failed' limit 1
        ) job on true;
        exit when refused is null or look = 2;
        perform make_rows(refused, given.leaving);
    end loop;

    with moved as (
        delete from live job using (
            select unnest(rows), unnest(given.claim_token), unnest(given.state), unnest(given.attempt),
                unnest(given.delay), unnest(given.report)::jsonb, unnest(given.progress), unnest(given.hold)
        ) wanted (tid, token, target, attempts, delay, report, new_progress, hold)
        where job.ctid = tid and claim_token = token  -- older servers follow a `ctid` to a newer version of its row
        returning job.*, target, attempts, report, coalesce(new_progress, progress) as last_progress,
            now + coalesce(delay, 0) * interval '1 second' as due, report #>> '{error,fingerprint}' as fingerprint,
            case when order_hash is not null then hold end as holds
    ), went_back as (
        insert into live
        select id, job_type, place, claim_order, claim_token + 1, due,
            case when holds then 'failed' else unclaimed_state(parked or awaits is not null, due, now) end,
            priority, attempts, parked, order_hash, started_at, binding, worker, expires_at, awaits, has_dependencies,
            last_progress, coalesce(fingerprint, case when target = 'enqueued' and attempts > 0 then cause end), tenant
        from moved where target = 'enqueued' or holds
    ), finished as (
        insert into history
        select id, job_type, claim_token + 1, run_at, now, target, priority, attempts, started_at, binding, worker,
            holds, last_progress, fingerprint, null, null, tenant
        from moved where target <> 'enqueued'
    ), reported as (
        insert into attempts
        select id, claim_token, now, started_at, attempt, worker, report from moved where report is not null
    )
    select count(*), min(claim_order) filter (where target = 'enqueued'),
        array_agg((order_hash, place)::vacancy)
            filter (where order_hash is not null and not parked and target <> 'enqueued' and holds is null),
        array_agg(id) filter (where has_dependencies and target <> 'enqueued'),
        array(
            select (job_type, target, coalesce(fingerprint, ''), count(*), coalesce(date_part('epoch',
                sum(started_at - run_at) filter (where state = 'processing' and started_at > run_at)), 0))::job_count
            from moved where target <> 'enqueued' or fingerprint is not null group by job_type, target, fingerprint
        )
    into moved_count, first_order, vacant, with_dependencies, counts from moved;
    if moved_count < cardinality(array_remove(rows, null)) then
        raise serialization_failure using message = 'Another transaction has changed one of these jobs.';
    end if;
end $$;

-- Records results, stores their follow-ups and starts entries. Segments and transitions come in order of id.
-- If a lease has been `lost`, it changes nothing. If a guard is `stale`, it starts nothing.
-- Its first row has the ids of the transitions that it refused, the lowest claim order that it may have enqueued, the
-- apps of the finished jobs' children, and the `watched` keys that have no rows now. The started entries follow by id.
-- A job's own transaction sends its COMMIT without waiting for the answer, so that gets an error for a refusal.
create or replace function write(
    changes log_changes, given transitions, follow_ups new_jobs, their_bodies bytea, unwanted discards,
    is_jobs_own boolean, guards jsonb, watched bigint[], skew float8
) returns table (
    lost bigint[], stale text, refused bigint[], first_order bigint, child_apps text[], freed bigint[],
    started_at float8, its_body bytea, its_envelope bytea, its_key bytea
) language plpgsql as $$
declare
    now timestamptz := clock(skew);
    counts job_count[];
    vacant vacancy[];
    with_dependencies bigint[];
    opened bigint[];
    started bigint[];
    unstarted bigint[];
    their_keys bigint[];
    step record;
begin
    perform commit_durably();
    if follow_ups.names is not null then
        perform make_way(follow_ups.names, follow_ups.order_hash);
    end if;
    if changes.first_id is not null then
        lost := lock_segments(changes);
        if lost is not null and is_jobs_own then
            raise 'The lease of this job has been revoked.' using errcode = 'NJ003';
        elsif lost is not null then
            return next;
            return;
        elsif changes.to_spill is not null then
            select array_agg(id) filter (where is_started), array_agg(id) filter (where not is_started),
                array_agg(order_hash) filter (where not is_started)
            into started, unstarted, their_keys from entries_of(changes.to_spill);
            perform spill(started, null) where started is not null;
        end if;
        if changes.to_start is not null then
            select * into stale from stale_guards(guards);
        end if;
        counts := change_segments(changes, stale is null, now);
        started_at := epoch(now);
    end if;

    if given.id is not null then
        step := move_rows(given, now);
        refused := step.refused;
        with_dependencies := step.with_dependencies;
        counts := counts || step.counts;
        if refused is not null and is_jobs_own then
            raise 'This worker no longer holds job %.', refused[1] using errcode = 'NJ004';
        elsif step.vacant is not null then
            step := advance(step.vacant, step.first_order, skew);
        end if;
        vacant := step.vacant;
        first_order := step.first_order;
    end if;
    -- Others may be finishing the rows of these entries' keys, so those are locked in one pass with the vacant.
    if unstarted is not null then
        perform from order_keys where order_hash = any (their_keys || array(select order_hash from unnest(vacant)))
        order by order_hash for update;
        perform spill(unstarted, null);
    end if;
    if vacant is not null or follow_ups.job_type is not null or with_dependencies is not null then
        if follow_ups.parent is not null then
            perform lock_jobs(follow_ups.parent);
        end if;
        -- One pass for both kinds of key, or two finishers whose follow-ups cross would deadlock.
        opened := lock_keys(array(select order_hash from unnest(vacant)) || follow_ups.key_of_row);
        child_apps := settle_dependencies(with_dependencies, now);
        if follow_ups.job_type is not null then
            perform add_jobs(follow_ups, their_bodies, opened, refused, now);
        end if;
        first_order := least(first_order, advance_or_close(vacant, skew));
    end if;
    perform add_to_counters(counts, now);
    if unwanted.to_trim is not null or unwanted.to_drop is not null then
        perform discard(unwanted, refused);
    end if;
    if watched is not null then
        select array_agg(key) into freed from unnest(watched) key
        where (select true from order_keys where order_hash = key) is null;
    end if;
    return next;
    if changes.to_start is not null and stale is null then
        return query
        select null::bigint[], null, null::bigint[], null::bigint, null::text[], null::bigint[], null::float8,
            body, envelope, key
        from inputs where id = any (changes.to_start) order by id;
    end if;
end $$;

-- Takes them in order of id.
create or replace function save(ids bigint[], tokens bigint[], progresses bytea[]) returns void language plpgsql as $$
declare
    saved record;
begin
    perform commit_durably();
    perform make_rows(ids, null);
    for saved in select * from unnest(ids, tokens, progresses) each (id, token, progress) loop
        update live set progress = saved.progress
        where id = saved.id and (state = 'processing') is true and claim_token = saved.token;
    end loop;
end $$;
