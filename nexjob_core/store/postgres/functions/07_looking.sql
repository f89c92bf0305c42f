-- Where there is work, and who is doing what.

-- A row for each log that has segments, and one with no `log` for each job type that has an enqueued row: one for
-- those with a tenant, and one for those without.
-- `first_order` is the claim order of the first. For rows it is read only if there are logs to compare it with.
create or replace function nexjob_store.look(of_app text)
returns table (queue text, name text, log bigint, binding text, first_order bigint, has_tenant boolean)
language plpgsql as $$
#variable_conflict use_column
declare
    has_logs boolean;
begin
    return query
    select queue::text collate "default", name::text collate "default", log, binding,
        nexjob_store.claim_order(priority, first_id), has_tenant
    from nexjob_store.job_types
    cross join lateral (select * from nexjob_store.logs where job_type = job_types.job_type offset 0) logs
    cross join lateral (
        select tenants is not null as has_tenant from nexjob_store.segments where log = logs.log
        order by shard desc, first_id desc limit 1
    ) last
    cross join lateral (
        select min(first_id) as first_id from generate_series(0, 31) number, nexjob_store.first_segment(log, number)
    ) first
    where app = of_app;
    has_logs := found;

    return query
    select queue::text collate "default", name::text collate "default", null::bigint, null::text, (
        select claim_order from nexjob_store.live
        where has_logs and not has_tenant and state = 'enqueued' and tenant is null and job_type = job_types.job_type
        order by claim_order limit 1
    ), has_tenant
    from nexjob_store.job_types
    cross join lateral (
        -- From the end, because the entries of claimed jobs litter the start of the index.
        (
            select false as has_tenant from nexjob_store.live
            where state = 'enqueued' and tenant is null and job_type = job_types.job_type
            order by claim_order desc limit 1
        )
        union all
        (
            select true from nexjob_store.live
            where state = 'enqueued' and tenant is not null and job_type = job_types.job_type
            order by tenant desc, claim_order desc limit 1
        )
    ) job
    where app = of_app;
end $$;

-- The tenants go backwards, so that each one's jobs are counted from the end, where claims leave no dead entries.
-- A step reads `reach` jobs, since that is quicker than a step for each tenant that has few. It leaves a tenant that
-- it cuts short to the next step, unless that tenant fills the whole step.
create or replace function nexjob_store.ready_tenants(of_type bigint, after text, wanted bigint, most bigint)
returns json language plpgsql as $$
declare
    reach integer := least(most, 16) + 8;
    past_all text := repeat(chr(1114111), 256);  -- the last character, and longer than any tenant
begin
    return (
        with recursive step (tenants, counts, last) as (
            select '{}'::text[] collate "C", '{}'::bigint[], coalesce(after, past_all) collate "C"
            union all
            select next.* from step cross join lateral (
                select array_agg(tenant), array_agg(case when jobs < reach or jobs >= most then least(jobs, most) else (
                    select count(*) from (
                        select from nexjob_store.live
                        where state = 'enqueued' and job_type = of_type and tenant = seen.tenant
                        order by claim_order desc limit most
                    ) job
                ) end), min(tenant)
                from (
                    select tenant, count(*) as jobs, max(number) = reach as is_cut_short
                    from (
                        select tenant, row_number() over (order by tenant desc rows current row) as number
                        from nexjob_store.live where state = 'enqueued' and job_type = of_type and tenant < step.last
                        order by tenant desc limit reach
                    ) job
                    group by tenant order by tenant desc
                ) seen
                where not is_cut_short or jobs >= least(most, reach)
            ) next
            where step.last is not null
        )
        select coalesce(json_agg(json_build_array(tenant, jobs)), '[]')
        from (select unnest(tenants) as tenant, unnest(counts) as jobs from step limit wanted) page
    );
end $$;

create or replace function nexjob_store.tenant_counts(of_app text, most bigint)
returns table (tenant text, jobs bigint) language plpgsql as $$
#variable_conflict use_column
declare
    job_types bigint[] := array(select nexjob_store.job_types_of(of_app));
begin
    return query
    select tenant, count(*)
    from (
        -- Each part has an index of its own.
        select job_type, tenant from nexjob_store.live where state < 'enqueued'
        union all
        select job_type, tenant from nexjob_store.live where state = 'enqueued'
        union all
        select job_type, tenant from nexjob_store.live where state = 'processing'
        union all
        select job_type, tenant
        from nexjob_store.segments join nexjob_store.logs using (log), unnest(tenants) with ordinality entry (tenant, number)
        where tenants is not null and get_bit(unstarted | started, number::integer - 1) = 1
    ) job
    where tenant is not null and job_type = any (job_types)
    group by job.tenant order by count(*) desc, job.tenant limit most;
end $$;

create or replace function nexjob_store.busy_workers(of_app text) returns setof text language plpgsql as $$
declare
    job_types bigint[] := array(select nexjob_store.job_types_of(of_app));
begin
    return query
    select worker from nexjob_store.live where state = 'processing' and (job_type = any (job_types)) is true
    union
    select worker from nexjob_store.segments segment
    where worker is not null and bit_count(started) > 0
        and (select job_type = any (job_types) from nexjob_store.logs where log = segment.log);
end $$;

create or replace function nexjob_store.in_flight(of_app text, of_worker text, skip_locked boolean)
returns bigint[] language plpgsql as $$
declare
    job_types bigint[] := array(select nexjob_store.job_types_of(of_app));
    rows bigint[];
    entries bigint[];
begin
    -- One statement, or a job that is spilled in between would be found in neither place.
    select array(
        select id from nexjob_store.live
        where state = 'processing' and worker = of_worker and (job_type = any (job_types)) is true
    ), array(
        select entry.id from nexjob_store.segments segment
        cross join lateral (select id from nexjob_store.entries where first_id = segment.first_id and is_started) entry
        where worker = of_worker and bit_count(started) > 0
            and (select job_type = any (job_types) from nexjob_store.logs where log = segment.log)
    ) into rows, entries;
    if skip_locked then
        rows := array(select id from nexjob_store.live where id = any (rows) for update skip locked);
    end if;
    return rows || entries;
end $$;
