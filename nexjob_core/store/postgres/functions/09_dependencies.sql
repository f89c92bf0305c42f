-- What a job's end concerns besides its key: its children, and a dedupe key that has a policy.

-- Makes jobs that have just been stored wait for their parents. The live ones are `locked` until the commit,
-- so whoever finishes one finds it marked, and sees the dependency.
create or replace function await_parents(jobs new_jobs, ids bigint[], locked tid[]) returns void
language plpgsql strict as $$
declare
    first_id bigint := (select min(id) from unnest(ids) id where id > 0);
    waiting record;
begin
    for waiting in
        with edge as materialized (
            select ids[number] as child, (select app from job_types where job_type = jobs.job_type[number]), parent,
                (select ctid from live where id = parent and state <> 'failed') as tid,
                (select state from finished(array[parent])) as outcome
            from unnest(jobs.child, jobs.parent) each (number, parent) where ids[number] > 0 and parent < first_id
        ), made as (
            insert into dependencies select child, parent, outcome, false, app from edge
            where tid is not null or outcome <> 'succeeded'
        )
        select child, count(*) as parents, bool_or(tid not in (select unnest(locked)) and tid is not null) as is_late
        from edge where tid is not null or outcome <> 'succeeded' group by child
    loop
        if waiting.is_late then
            raise serialization_failure using message = 'A parent of one of these jobs has just been retried.';
        end if;
        update live set state = 'waiting', awaits = waiting.parents, has_dependencies = true where id = waiting.child;
    end loop;
    update live set has_dependencies = true where ctid = any (locked) and has_dependencies is null;
end $$;

-- For jobs that have just left the live table; one that is not in history was deleted. Returns their children's apps.
create or replace function settle_dependencies(ids bigint[], now timestamptz, out apps text[])
language plpgsql strict as $$
declare
    taken record;
begin
    for taken in
        select id, decode(dedupe_policy ->> 'digest', 'base64') as digest,
            dedupe_policy -> 'states' ? (select state::text from finished(array[inputs.id])) as lasts,
            least((dedupe_policy ->> 'seconds')::float8, 1e11) as seconds  -- infinity arrives as null
        from inputs where id = any (ids) and dedupe_policy is not null order by digest
    loop
        if taken.lasts and taken.seconds > 0 then
            update dedupe_keys set lapses_at = now + taken.seconds * interval '1 second'
            where digest = taken.digest and job_id = taken.id;
        else
            delete from dedupe_keys where digest = taken.digest and job_id = taken.id;
        end if;
    end loop;

    -- One pass for both ends, or a parent's finisher and a child's would deadlock.
    perform from (
        select child, parent from dependencies where child = any (ids)
        union select child, parent from dependencies where outcome is null and parent = any (ids)
        order by child, parent
    ) edge, lateral (select from dependencies where child = edge.child and parent = edge.parent for update) locked;
    if found then
        delete from dependencies where child = any (ids);
        with ended as (
            update dependencies set outcome = coalesce((select state from finished(array[parent])), 'cancelled')
            where outcome is null and parent = any (ids) returning app
        )
        select array_agg(distinct app) into apps from ended;
    end if;
end $$;

-- Passes the outcomes of parents on to their children, and says how many it passed on.
create or replace function note_parents(of_app text, most integer, now timestamptz) returns integer
language plpgsql as $$
declare
    rows tid[];
    children bigint[];
    news record;
    total integer := 0;
begin
    select array_agg(ctid), array_agg(child) into rows, children from (
        select ctid, child from dependencies where outcome is not null and not noted and app = of_app
        order by child, parent limit most
    ) ended;
    if rows is null then
        return 0;
    end if;
    perform lock_jobs(children);
    for news in
        with met as (
            delete from dependencies where ctid = any (rows) and outcome = 'succeeded' returning child, outcome
        ), broken as (
            update dependencies set noted = true where ctid = any (rows) and outcome <> 'succeeded' and not noted
            returning child, outcome
        )
        select child, count(*) as edges, count(*) filter (where outcome = 'succeeded') as met
        from (table met union all table broken) edge group by child
    loop
        update live set awaits = nullif(awaits - news.met, 0),
            state = unclaimed_state(parked or awaits > news.met, run_at, now),
            expires_at = case when news.met < news.edges then '-infinity' else expires_at end
        where id = news.child and state <> 'processing';
        total := total + news.edges;
    end loop;
    return total;
end $$;
