-- Where there is work, and who holds what.

create or replace function nexjob_store.ready(of_app text) returns table (queue text, name text)
language plpgsql as $$
begin
    return query
    select lines.queue, lines.name
    from nexjob_store.lines
    cross join lateral (
        -- From the end, because the entries of claimed jobs litter the start.
        (select from nexjob_store.packs where not isempty(ready) and line = lines.line order by turn desc limit 1)
        union all
        (select from nexjob_store.live where state = 'enqueued' and line = lines.line order by turn desc limit 1)
        limit 1
    ) job
    where app = of_app
    order by 1, 2;
end $$;

create or replace function nexjob_store.holders(of_app text) returns setof text language plpgsql as $$
declare
    lines bigint[] := array(select nexjob_store.lines_of(of_app));
begin
    return query
    select worker from nexjob_store.live where state = 'processing' and (line = any (lines)) is true
    union
    select worker from nexjob_store.held_packs where block >= 0 and line = any (lines);
end $$;

create or replace function nexjob_store.held(of_app text, holder text, skip_locked boolean)
returns bigint[] language plpgsql as $$
declare
    lines bigint[] := array(select nexjob_store.lines_of(of_app));
    found_ids bigint[];
begin
    found_ids := array(
        select id from nexjob_store.live where state = 'processing' and worker = holder and (line = any (lines)) is true
        union all
        select id from nexjob_store.held_packs, nexjob_store.members(ids)
        where block >= 0 and worker = holder and line = any (lines)
    );
    if not skip_locked then
        return found_ids;
    end if;
    return array(
        select * from (
            select id from nexjob_store.live where state = 'processing' and id = any (found_ids) for update skip locked
        ) job
        union all
        select id from (
            select ids from nexjob_store.held_packs where block >= 0 and worker = holder and line = any (lines)
            for update skip locked
        ) pack, nexjob_store.members(ids)
    );
end $$;
