-- The first `most` scheduled jobs of each of the app's job types, of those that are due by that time.
create or replace function scheduled(of_app text, due_by timestamptz, most integer)
returns table (tid tid, run_at timestamptz, place bigint) language sql stable as $$
    select job.* from job_types_of(of_app) of_type cross join lateral (
        select ctid, run_at, place from live where state = 'scheduled' and job_type = of_type and run_at <= due_by
        order by run_at, place limit most
    ) job
$$;

create or replace function promote(
    of_app text, most integer, skew float8, out count integer, out next_in float8, out unrunnable text
) language plpgsql as $$
declare
    now timestamptz := clock(skew);
    due tid[] := array(select tid from scheduled(of_app, now, most) order by run_at, place limit most);
begin
    update live set state = 'enqueued'
    where ctid = any (array(select ctid from live where ctid = any (due) for update skip locked));
    get diagnostics count = row_count;
    count := count + note_parents(of_app, most, now);
    select greatest(0, date_part('epoch', run_at - now)) into next_in from scheduled(of_app, 'infinity', 1)
    order by run_at limit 1;

    select json_agg(json_build_object(
        'id', id, 'fence', claim_token, 'attempt', attempt, 'parent', parent, 'parent_state', outcome
    ))
    into unrunnable from (
        select job.* from job_types_of(of_app) of_type cross join lateral (
            select id, claim_token, attempt, expires_at from live
            where state < 'processing' and job_type = of_type and expires_at <= now order by expires_at limit most
        ) job order by expires_at limit most
    ) job left join lateral (
        select parent, outcome from dependencies where noted and child = job.id order by parent limit 1
    ) edge on true;
end $$;
