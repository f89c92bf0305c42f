create or replace function nexjob_store.add_to_counters(counted nexjob_store.minutes[])
returns void language plpgsql as $$
declare
    kind nexjob_store.minutes;
begin
    if cardinality(counted) > 1 then
        counted := array(select each from unnest(counted) each order by job_type, state, fingerprint);
    end if;
    foreach kind in array coalesce(counted, '{}') loop
        if kind.state <> 'enqueued' then
            insert into nexjob_store.totals as total
            values (kind.job_type, kind.state, kind.fingerprint, kind.stripe, kind.count)
            on conflict on constraint totals_pkey do update set count = total.count + kind.count;
        end if;
        insert into nexjob_store.minutes as minute values (kind.*)
        on conflict on constraint minutes_pkey do update
        set count = minute.count + kind.count, wait_seconds = minute.wait_seconds + kind.wait_seconds;
    end loop;
end $$;

-- Takes the jobs' rows out of `live`, and puts each where its transition says. Returns what is left to do for them.
create or replace function nexjob_store.move_rows(
    transitions nexjob_store.transitions, now timestamptz, out refused bigint[], out first_order bigint,
    out vacant nexjob_store.vacancy[], out with_dependencies bigint[], out counted nexjob_store.minutes[]
) language plpgsql as $$
declare
    rows tid[];
    located bigint;
    leaving bigint[];
    moved_count bigint;
begin
    for look in 1..2 loop
        select array_agg(ctid), count(ctid), array_agg(id) filter (where ctid is null),
            array_agg(id) filter (where ctid is null and claim_token = 0 and state <> 'enqueued' and hold is null)
        into rows, located, refused, leaving
        from (
            select unnest(transitions.id) as id, unnest(transitions.claim_token) as claim_token,
                unnest(transitions.state) as state, unnest(transitions.hold) as hold
        ) wanted
        left join lateral (
            select ctid from nexjob_store.live
            where id = wanted.id and claim_token = wanted.claim_token and state <> 'failed'
            limit 1
        ) job on true;
        exit when refused is null or look = 2;
        perform nexjob_store.make_rows(array(select unnest(refused) except select unnest(leaving)));
        perform nexjob_store.take_out(leaving, leaving);
    end loop;

    with moved as (
        delete from nexjob_store.live job
        using (
            select unnest(rows) as tid, unnest(transitions.claim_token) as claim_token,
                unnest(transitions.state) as target, unnest(transitions.attempt) as attempts,
                unnest(transitions.delay) as delay, unnest(transitions.report)::jsonb as report,
                unnest(transitions.progress) as progress, unnest(transitions.hold) as hold
        ) wanted
        -- Older servers follow a `ctid` to a newer version of its row.
        where job.ctid = wanted.tid and job.claim_token = wanted.claim_token
        returning id, job_type, place, claim_order, job.claim_token, run_at, state, priority, attempt, parked,
            order_hash, started_at, binding, worker, expires_at, awaits, has_dependencies, tenant,
            coalesce(wanted.progress, job.progress) as progress,
            coalesce(
                report #>> '{error,fingerprint}', case when target = 'enqueued' and attempts > 0 then cause end
            ) as cause,
            case when order_hash is not null then hold end as holds, target, attempts, delay, report
    ), went_back as (
        insert into nexjob_store.live
        select id, job_type, place, claim_order, claim_token + 1, due,
            case when holds then 'failed' else nexjob_store.unclaimed_state(parked or awaits is not null, due, now) end,
            priority, attempts, parked, order_hash, started_at, binding, worker, expires_at, awaits, has_dependencies,
            progress, cause, tenant
        from moved, lateral (select now + coalesce(delay, 0) * interval '1 second' as due) due
        where target = 'enqueued' or holds
    ), finished as (
        insert into nexjob_store.history
        select id, job_type, claim_token + 1, run_at, now, target, priority, attempts, started_at, binding,
            worker, holds, progress, cause, null, null, tenant
        from moved where target <> 'enqueued'
    ), reported as (
        insert into nexjob_store.attempts
        select id, claim_token, now, started_at, attempt, worker, report from moved where report is not null
    )
    select count(*), min(claim_order) filter (where target = 'enqueued'),
        array_agg((order_hash, place)::nexjob_store.vacancy)
            filter (where order_hash is not null and not parked and target <> 'enqueued' and holds is null),
        array_agg(id) filter (where has_dependencies and target <> 'enqueued'),
        array(
            select (
                job_type, date_trunc('minute', now, 'UTC'), target, coalesce(fingerprint, ''), nexjob_store.stripe(),
                count(*),
                coalesce(date_part('epoch', sum(started_at - run_at)
                    filter (where state = 'processing' and started_at > run_at)), 0)
            )::nexjob_store.minutes
            from moved, lateral (select report #>> '{error,fingerprint}' as fingerprint) error
            where target <> 'enqueued' or fingerprint is not null
            group by job_type, target, coalesce(fingerprint, '')
        )
    into moved_count, first_order, vacant, with_dependencies, counted
    from moved;
    perform nexjob_store.expect(located, moved_count);
end $$;

-- Records results, stores their follow-ups and starts entries. Segments and transitions come in order of id.
-- If a lease has been `lost`, it changes nothing. If a guard is `stale`, it starts nothing.
-- Its first row has the ids of the transitions that it refused, the lowest claim order that it may have enqueued, the
-- apps of the finished jobs' children, and the `watched` keys that have no rows now. The started entries follow by id.
create or replace function nexjob_store.write(
    changes nexjob_store.log_changes, transitions nexjob_store.transitions, follow_ups nexjob_store.new_jobs,
    their_bodies bytea, discards nexjob_store.discards, guards jsonb, watched bigint[], skew double precision
) returns table (
    lost bigint[], stale text, refused bigint[], first_order bigint, child_apps text[], freed bigint[],
    started_at double precision, its_body bytea, its_envelope bytea, its_key bytea
) language plpgsql as $$
declare
    now timestamptz := nexjob_store.now(skew);
    counted nexjob_store.minutes[];
    vacant nexjob_store.vacancy[];
    with_dependencies bigint[];
    opened bigint[];
    started bigint[];
    unstarted bigint[];
    their_keys bigint[];
    step record;
begin
    perform nexjob_store.commit_durably();
    if follow_ups.logs is not null then
        perform nexjob_store.make_way(follow_ups.logs, follow_ups.order_hash);
    end if;
    if changes.first_id is not null then
        lost := nexjob_store.lock_segments(changes);
        if lost is not null then
            return next;
            return;
        end if;
        if changes.to_spill is not null then
            select array_agg(id) filter (where is_started), array_agg(id) filter (where not is_started),
                array_agg(order_hash) filter (where not is_started)
            into started, unstarted, their_keys
            from nexjob_store.entries_of(changes.to_spill);
        end if;
        if started is not null then
            perform nexjob_store.spill(started, null);
        end if;
        if changes.to_start is not null then
            stale := (select key from nexjob_store.stale_guards(guards) limit 1);
        end if;
        counted := nexjob_store.change_segments(changes, stale is null, now);
        started_at := nexjob_store.epoch(now);
    end if;

    if transitions.id is not null then
        step := nexjob_store.move_rows(transitions, now);
        refused := step.refused;
        first_order := step.first_order;
        with_dependencies := step.with_dependencies;
        counted := counted || step.counted;
        if step.vacant is not null then
            step := nexjob_store.advance(step.vacant, skew);
            vacant := step.vacant;
            first_order := least(first_order, step.first_order);
        end if;
    end if;
    -- Others may be finishing the rows of these entries' keys, so those are locked in one pass with the vacant.
    if unstarted is not null then
        perform from nexjob_store.order_keys
        where order_hash = any (their_keys || array(select order_hash from unnest(vacant)))
        order by order_hash
        for update;
        perform nexjob_store.spill(unstarted, null);
    end if;
    if vacant is not null or follow_ups.job_type is not null or with_dependencies is not null then
        if follow_ups.parent is not null then
            perform nexjob_store.lock_jobs(follow_ups.parent);
        end if;
        -- One pass for both kinds of key, or two finishers whose follow-ups cross would deadlock.
        opened := nexjob_store.lock_keys(
            array(select order_hash from unnest(vacant)) || nexjob_store.keys_of_rows(follow_ups)
        );
        if with_dependencies is not null then
            child_apps := nexjob_store.settle_dependencies(with_dependencies, now);
        end if;
        if follow_ups.job_type is not null then
            perform nexjob_store.add_jobs(follow_ups, their_bodies, opened, coalesce(refused, '{}'), now);
        end if;
        first_order := least(first_order, nexjob_store.close_or_advance(vacant, skew));
    end if;
    perform nexjob_store.add_to_counters(counted);
    if discards.to_trim is not null or discards.to_drop is not null then
        perform nexjob_store.discard(discards, refused);
    end if;
    if watched is not null then
        freed := array(
            select key from unnest(watched) key
            where (select true from nexjob_store.order_keys where order_hash = key) is null
        );
    end if;
    return next;
    if changes.to_start is not null and stale is null then
        return query
        select null::bigint[], null, null::bigint[], null::bigint, null::text[], null::bigint[], null::float8,
            body, envelope, key
        from nexjob_store.inputs where id = any (changes.to_start) order by id;
    end if;
end $$;

-- For a job's own transaction, whose COMMIT is sent without waiting for the answer. An error makes it a rollback.
create or replace function nexjob_store.insist(lost bigint[], refused bigint[]) returns void language plpgsql as $$
begin
    if lost is not null then
        raise 'The lease of this job has been revoked.' using errcode = 'NJ003';
    elsif refused is not null then
        raise 'This worker no longer holds job %.', refused[1] using errcode = 'NJ004';
    end if;
end $$;

-- Takes them in order of id.
create or replace function nexjob_store.save(ids bigint[], claim_tokens bigint[], progresses bytea[])
returns void language plpgsql as $$
declare
    saved record;
begin
    perform nexjob_store.commit_durably();
    perform nexjob_store.make_rows(ids);
    for saved in select unnest(ids) as id, unnest(claim_tokens) as claim_token, unnest(progresses) as progress loop
        update nexjob_store.live set progress = saved.progress
        where id = saved.id and (state = 'processing') is true and claim_token = saved.claim_token;
    end loop;
end $$;
