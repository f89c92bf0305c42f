-- What ties a job to others: its parents, its children, and a token that has a lifetime.

-- Gives jobs that have just been stored their deadlines, and ties those whose token has a lifetime.
create or replace function nexjob_store.set_terms(ids bigint[], expiries double precision[], all_terms text[])
returns void language plpgsql as $$
begin
    update nexjob_store.live
    set expires_at = run_at + expires_after * interval '1 second',
        tied = case when terms is not null then true end
    from (select unnest(ids) as id, unnest(expiries) as expires_after, unnest(all_terms) as terms) job
    where (expires_after is not null or terms is not null)
        and ctid = (select ctid from nexjob_store.live where state <> 'processing' and id = job.id);
end $$;

-- Makes jobs that have just been stored wait for their parents. The live ones are `locked` until the commit,
-- so whoever finishes one finds it tied, and sees the edge.
create or replace function nexjob_store.await_parents(
    ids bigint[], lines bigint[], children integer[], parents bigint[], locked tid[]
) returns void language plpgsql as $$
declare
    first_id bigint := (select min(id) from unnest(ids) id where id > 0);
    waiting record;
begin
    for waiting in
        with wanted as (
            select ids[number] as child, lines[number] as line, parent, unfinished.ctid as tid,
                (select state from nexjob_store.finished(array[parent])) as outcome
            from (select unnest(children) as number, unnest(parents) as parent) edge
            left join lateral (
                select ctid from nexjob_store.live where state = 'processing' and id = parent
                union all
                select ctid from nexjob_store.live where state <> 'processing' and state <> 'failed' and id = parent
                limit 1
            ) unfinished on true
            where ids[number] > 0 and parent < first_id
        ), made as (
            insert into nexjob_store.edges
            select child, parent, outcome, false, (select app from nexjob_store.lines where line = wanted.line)
            from wanted where tid is not null or outcome <> 'succeeded'
        )
        select child, count(*) as parents,
            count(*) filter (where tid is not null and tid not in (select unnest(locked))) as unlocked
        from wanted where tid is not null or outcome <> 'succeeded'
        group by child
    loop
        perform nexjob_store.expect(waiting.unlocked, 0);  -- a parent has just been revived
        update nexjob_store.live set state = 'waiting', awaits = waiting.parents, tied = true
        where state <> 'processing' and id = waiting.child;
    end loop;
    update nexjob_store.live set tied = true where ctid = any (locked) and tied is null;
end $$;

-- For jobs that have just left the live table; one that is not in history was deleted.
-- Returns their children's apps.
create or replace function nexjob_store.untie(ids bigint[], now timestamptz) returns text[] language plpgsql as $$
declare
    token record;
    apps text[];
begin
    for token in
        select id, decode(terms ->> 'digest', 'base64') as digest,
            terms -> 'states' ? (select state::text from nexjob_store.finished(array[inputs.id])) as lasts,
            least((terms ->> 'seconds')::double precision, 1e11) as seconds  -- infinity arrives as null
        from nexjob_store.inputs where id = any (ids) and terms is not null
        order by digest
    loop
        if token.lasts and token.seconds > 0 then
            update nexjob_store.tokens set lapses_at = now + token.seconds * interval '1 second'
            where digest = token.digest and job_id = token.id;
        else
            delete from nexjob_store.tokens where digest = token.digest and job_id = token.id;
        end if;
    end loop;

    -- One pass for both ends, or a parent's finisher and a child's would deadlock.
    perform from (
        select child, parent from nexjob_store.edges where child = any (ids)
        union
        select child, parent from nexjob_store.edges where outcome is null and parent = any (ids)
        order by child, parent
    ) edge
    cross join lateral (
        select from nexjob_store.edges where child = edge.child and parent = edge.parent for update
    ) locked;
    if not found then
        return null;
    end if;
    delete from nexjob_store.edges where child = any (ids);
    with ended as (
        update nexjob_store.edges
        set outcome = coalesce((select state from nexjob_store.finished(array[parent])), 'cancelled')
        where outcome is null and parent = any (ids)
        returning app
    )
    select array_agg(distinct app) into apps from ended;
    return apps;
end $$;

-- Passes the outcomes of parents on to their children, and says for how many edges it did.
create or replace function nexjob_store.note_parents(of_app text, most integer, now timestamptz)
returns integer language plpgsql as $$
declare
    rows tid[];
    children bigint[];
    news record;
    total integer := 0;
begin
    select array_agg(ctid), array_agg(child) into rows, children
    from (
        select ctid, child from nexjob_store.edges where outcome is not null and not noted and app = of_app
        order by child, parent limit most
    ) ended;
    if rows is null then
        return 0;
    end if;
    perform nexjob_store.lock_jobs(children);
    for news in
        with met as (
            delete from nexjob_store.edges where ctid = any (rows) and outcome = 'succeeded' returning child
        ), broken as (
            update nexjob_store.edges set noted = true
            where ctid = any (rows) and outcome <> 'succeeded' and not noted
            returning child
        )
        select child, count(*) as edges, count(*) filter (where succeeded) as met
        from (select child, true as succeeded from met union all select child, false from broken) edge
        group by child
    loop
        update nexjob_store.live
        set awaits = nullif(awaits - news.met, 0),
            state = nexjob_store.resting(parked or awaits > news.met, run_at, now),
            expires_at = case when news.met < news.edges then '-infinity' else expires_at end
        where state <> 'processing' and id = news.child;
        total := total + news.edges;
    end loop;
    return total;
end $$;
