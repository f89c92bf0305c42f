-- Shares `room` among the grants by looking ahead, so that a claim locks only what it takes.
create or replace function share(grants job_grant[], room integer) returns setof job_grant language sql stable as $$
    with ahead as (
        select *, row_number() over (partition by queue, source, priority order by claim_order) as in_source
        from unnest(grants) asked cross join lateral (
            select claim_order, priority from live
            where state = 'enqueued' and tenant is null and job_type = asked.job_type and claim_order >= after
            order by claim_order limit least(most, room)
        ) job
    ), chosen as (
        select * from ahead
        order by row_number() over (partition by queue order by priority desc, in_source, source), queue limit room
    )
    select job_type, queue, source, count(*)::integer, per_key, min(claim_order) from chosen
    group by job_type, queue, source, per_key
$$;

-- Locks and returns the rows that may run directly behind those of the `heads` that are of this grant.
create or replace function followers(heads tid[], its job_grant, room integer, now timestamptz) returns tid[]
language plpgsql as $$
declare
    own live[] := array(select live from live where ctid = any (heads) and job_type = its.job_type);
    behind tid[] := array(
        select job.ctid from (select * from unnest(own) order by claim_order) head cross join lateral (
            select ctid, bool_and(
                job_type = head.job_type and state = 'waiting' and run_at <= now and awaits is null and tenant is null
            ) over (order by place rows unbounded preceding) as is_unbroken
            from live where parked and order_hash = head.order_hash and place > head.place
            order by place limit least(its.per_key - 1, room)
        ) job
        where is_unbroken limit least(room, its.most - cardinality(own))
    );
begin
    -- A hole among them would break the order, so if any is locked, this claim takes the heads alone.
    perform where behind <@ array(select ctid from live where ctid = any (behind) for update skip locked);
    return case when found then behind end;
end $$;

-- Locks and returns the rows that these grants allow.
create or replace function lock_granted(asked jsonb, room integer, now timestamptz, out taken tid[])
language plpgsql as $$
declare
    grants job_grant[] := array(select each from jsonb_populate_recordset(null::job_grant, asked) each);
    its job_grant;
begin
    taken := '{}';
    foreach its in array case when cardinality(grants) = 1 then grants
        else array(select each from share(grants, room) each) end
    loop
        taken := taken || array(
            select ctid from live
            where state = 'enqueued' and tenant is null and job_type = its.job_type and claim_order >= its.after
            order by claim_order limit least(its.most, room) for update skip locked
        );
    end loop;
    foreach its in array grants loop
        continue when its.per_key = 1 or cardinality(taken) in (0, room);
        taken := taken || followers(taken, its, room - cardinality(taken), now);
    end loop;
end $$;

-- Locks and returns the rows that these tenants may have: the first of each, then the second of each, and so on.
create or replace function lock_for_tenants(asked tenant_grant, out taken tid[]) language plpgsql as $$
begin
    taken := array(
        select ctid from unnest(asked.tenant, asked.most, asked.after) with ordinality each (tenant, most, after, turn)
        cross join lateral (
            select ctid, claim_order from live
            where state = 'enqueued' and job_type = asked.job_type and tenant = each.tenant and claim_order >= after
            order by claim_order limit most for update skip locked
        ) job
        order by row_number() over (partition by turn order by claim_order), turn
    );
end $$;

-- The first of the rows, up to the one that takes their size past `most`. Tenants' rows go in the order given.
create or replace function within_bytes(rows tid[], most bigint) returns setof tid language sql stable as $$
    select tid from (
        select tid, sum(size) over (order by rank) - size as before from unnest(rows) with ordinality given (tid, turn)
        cross join lateral (
            select id, case when tenant is null then place else turn end as rank from live where ctid = tid limit 1
        ) job cross join lateral (
            select coalesce(octet_length(body), 0) + coalesce(octet_length(envelope), 0) as size from inputs
            where id = job.id limit 1
        ) input
    ) job where before < most
$$;

-- Takes either `grants` and the `room` for them, or `for_tenants`. From `attempt` on, the columns are a Claim's fields.
-- A stale guard gives one row, with no id, and with the guard's key as its binding.
create or replace function claim(
    claimer text, new_token bigint, grants jsonb, room integer, for_tenants tenant_grant, most_bytes bigint,
    guards jsonb, skew float8
) returns table (
    id bigint, job_type bigint, claim_order bigint, attempt integer, order_hash bigint, binding text, body bytea,
    envelope bytea, key bytea, progress bytea, overdue boolean, waited float8, origin text, tenant text
) language plpgsql as $$
#variable_conflict use_column
declare
    now timestamptz := clock(skew);
    taken tid[] := case when grants is null then lock_for_tenants(for_tenants) else lock_granted(grants, room, now) end;
begin
    -- Only now, or a job that became ready after a shared value had changed could be taken.
    select * into binding from stale_guards(guards);
    if found then
        return next;
    elsif taken <> '{}' then
        if most_bytes is not null then
            taken := array(select * from within_bytes(taken, most_bytes));
        end if;
        perform commit_durably();
        return query
        with claimed as (
            update live set state = 'processing', attempt = attempt + 1, claim_token = new_token, worker = claimer,
                started_at = now, expires_at = case when expires_at <= now then expires_at end
            where ctid = any (taken) returning *
        )
        select id, job_type, case when not parked then claim_order end, attempt, order_hash, binding, body, envelope,
            key, progress, expires_at is not null, greatest(date_part('epoch', now - run_at), 0), null::text, tenant
        from (select * from claimed order by place) job
        cross join lateral (select body, envelope, key from inputs where id = job.id limit 1) input
        order by job.place;
    end if;
end $$;
