-- Where there is work, and who is doing what.

-- A row if the job type has an enqueued row with no tenant, and another if it has one with a tenant.
-- It looks from the end, because the entries of claimed jobs litter the start of an index.
create or replace function enqueued_kinds(of_type bigint) returns table (has_tenant boolean) language sql stable as $$
    (select false from live where state = 'enqueued' and tenant is null and job_type = of_type
        order by claim_order desc limit 1)
    union all
    (select true from live where state = 'enqueued' and tenant is not null and job_type = of_type
        order by tenant desc, claim_order desc limit 1)
$$;

-- A row for each log that has segments, and one with no `log` for each kind of enqueued rows.
-- `first_order` is the claim order of the first. For rows it is read only if there are logs to compare it with.
create or replace function look(of_app text)
returns table (queue text, name text, log bigint, binding text, first_order bigint, has_tenant boolean)
language plpgsql as $$
#variable_conflict use_column
begin
    return query
    with of_logs as (
        select queue, name, log, binding, claim_order(priority, (
            select min(first_id) from generate_series(0, 31) number, first_segment(each.log, number)
        )), has_tenant
        from job_types cross join lateral (select * from logs where job_type = job_types.job_type offset 0) each
        cross join lateral (
            select tenants is not null as has_tenant from segments where log = each.log
            order by shard desc, first_id desc limit 1
        ) last
        where app = of_app
    )
    select * from of_logs
    union all
    select queue, name, null, null, (
        select claim_order from live where state = 'enqueued' and tenant is null and job_type = job_types.job_type
            and not has_tenant and exists (select from of_logs) order by claim_order limit 1
    ), has_tenant
    from job_types cross join lateral enqueued_kinds(job_type) where app = of_app;
end $$;

-- The tenants go backwards, so that each one's jobs are counted from the end, where claims leave no dead entries.
-- A step reads `reach` jobs, since that is quicker than a step for each tenant that has few. It leaves a tenant that
-- it cuts short to the next step, unless that tenant fills the whole step.
create or replace function ready_tenants(of_type bigint, after text, wanted bigint, most bigint, out page text)
language plpgsql as $$
declare
    reach integer := least(most, 16) + 8;
    past_all text := repeat(chr(1114111), 256);  -- the last character, and longer than any tenant
begin
    with recursive step (tenants, counts, last) as (
        select '{}'::text[] collate "C", '{}'::bigint[], coalesce(after, past_all) collate "C"
        union all
        select next.* from step cross join lateral (
            select array_agg(tenant), array_agg(case when jobs < reach or jobs >= most then least(jobs, most) else (
                select count(*) from (
                    select from live where state = 'enqueued' and job_type = of_type and tenant = seen.tenant
                    order by claim_order desc limit most
                ) job
            ) end), min(tenant)
            from (
                select tenant, count(*) as jobs, max(number) = reach as is_cut_short from (
                    select tenant, row_number() over (order by tenant desc rows current row) as number from live
                    where state = 'enqueued' and job_type = of_type and tenant < step.last
                    order by tenant desc limit reach
                ) job group by tenant order by tenant desc
            ) seen where not is_cut_short or jobs >= least(most, reach)
        ) next where step.last is not null
    )
    select coalesce(json_agg(json_build_array(tenant, jobs)), '[]') into page
    from (select unnest(tenants) as tenant, unnest(counts) as jobs from step limit wanted) each;
end $$;

create or replace function tenant_counts(of_app text, most bigint) returns table (tenant text, jobs bigint)
language sql as $$
    select tenant, count(*) from (
        -- Each part has an index of its own.
        select job_type, tenant from live where state < 'enqueued'
        union all select job_type, tenant from live where state = 'enqueued'
        union all select job_type, tenant from live where state = 'processing'
        union all
        select job_type, tenant from segments join logs using (log), unnest(tenants) with ordinality each (tenant, nth)
        where tenants is not null and get_bit(unstarted | started, nth::integer - 1) = 1
    ) job
    where tenant is not null and job_type = any (array(select job_types_of(of_app)))
    group by tenant order by count(*) desc, tenant limit most
$$;

-- The rows that are being processed, and the segments that have started entries.
-- It is one statement, or a job that is spilled meanwhile would be missed.
create or replace function claimed(of_app text) returns table (row_id bigint, segment bigint, worker text)
language sql stable as $$
    select id, first_id, worker from (
        select id, null::bigint as first_id, worker, job_type from live where state = 'processing'
        union all
        select null, first_id, worker, (select job_type from logs where log = segments.log) from segments
        where worker is not null and bit_count(started) > 0
    ) each where (job_type in (select job_types_of(of_app))) is true
$$;

create or replace function busy_workers(of_app text) returns setof text
language sql as $$ select distinct worker from claimed(of_app) $$;

create or replace function in_flight(of_app text, of_worker text, skip_locked boolean) returns setof bigint
language sql as $$
    select id from claimed(of_app) each cross join lateral (
        select row_id as id where segment is null
            and (not skip_locked or (select true from live where id = row_id for update skip locked))
        union all
        select id from entries where first_id = segment and is_started offset 0
    ) job where worker = of_worker
$$;
